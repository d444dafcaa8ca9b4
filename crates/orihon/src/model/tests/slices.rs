//! Slices of programs, and what has to be downloaded for them.

use std::fs;

use crate::checkpoint::MockHub;
use crate::checkpoint::scratch::open;
use crate::model::{build, build_for};
use crate::ops::{Program, Tensor};
use crate::testing::fixture;

/// The values of its matrices, and all else that its ops hold.
fn contents(program: &Program) -> (Vec<Vec<f32>>, String) {
    let values = program.matrices().map(|matrix| Tensor::to_f32(matrix).unwrap()).collect();
    let ops = format!("{:#?}", (&program.ops, &program.ropes));
    let is_about_files =
        |line: &&str| ["fd:", "path:", "is_filling:"].iter().any(|key| line.contains(key));
    (values, ops.lines().filter(|line| !is_about_files(line)).collect())
}

#[test]
fn a_slice_from_the_hub_is_that_of_the_whole_file_for_every_fixture() {
    let mut checked = 0;
    for entry in fs::read_dir(fixture("")).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let is_gguf = name.ends_with(".gguf");
        let has_modules = entry.path().join("modules.json").exists();
        let is_incomplete = ["bert_reranker.gguf", "gemma3_text.gguf"].contains(&&*name);
        if !(is_gguf || entry.path().join("config.json").exists()) || has_modules || is_incomplete {
            continue;
        }
        let local = open(entry.path()).unwrap();
        let whole = build(&local).unwrap().program;
        for span in whole.cuts().windows(2).map(|pair| pair[0]..pair[1]) {
            let hub = MockHub::serving(if is_gguf { "qwen3" } else { &name });
            if is_gguf {
                hub.files
                    .remove("model.safetensors")
                    .write("model.gguf", fs::read(entry.path()).unwrap());
            }
            let remote = hub.open_in_pieces("org/model").unwrap();
            assert_eq!(remote.digest(), local.digest(), "{name}");
            let own = build_for(&remote, Some(span.clone())).unwrap().program;
            let [own, expected] =
                [&own, &whole].map(|program| program.slice(span.clone()).unwrap().program);
            assert!(contents(&own) == contents(&expected), "{name} {span:?}");
            checked += 1;
        }
    }
    assert!(checked > 40, "{checked}");
}

#[test]
fn only_the_wanted_layers_are_downloaded_and_only_once_even_if_connections_break() {
    let hub = MockHub::serving("qwen3");
    hub.state().piece = Some(3000);
    let sent_for = |layers| {
        let program =
            build_for(&hub.open_in_pieces("org/model").unwrap(), Some(layers)).unwrap().program;
        (program, std::mem::take(&mut hub.state().weight_bytes_sent))
    };
    let (outline, for_header) = sent_for(0..0);
    assert!(for_header < hub.files.read("model.safetensors").len() / 20);
    let last = outline.layers.len() - 1..outline.layers.len();
    let needed: usize =
        outline.slice(last.clone()).unwrap().program.matrices().map(|m| m.bytes()).sum();
    assert!(sent_for(last.clone()).1.abs_diff(needed) < for_header);
    assert_eq!(sent_for(last).1, 0);
    hub.state().ignores_ranges = true;
    let refusal = build(&hub.open_in_pieces("org/model").unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("orihon pull"), "{refusal}");
    hub.state().piece = None;
    build(&hub.open("org/model", &|_| {}).unwrap()).unwrap();
    let blobs = std::fs::read_dir(hub.cached("blobs")).unwrap();
    assert!(blobs.flatten().all(|blob| blob.path().extension().is_none()), "pieces are left");
}

#[test]
fn a_cut_through_a_shared_cache_or_beyond_the_layers_is_refused() {
    let program = build(&open(fixture("gemma4")).unwrap()).unwrap().program;
    let count = program.layers.len();
    for (layers, cause) in
        [(0..count - 1, "share a cache"), (0..count + 1, "no layers"), (1..1, "no layers")]
    {
        let refusal = program.slice(layers).err().unwrap();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
}
