use std::collections::BTreeMap;

use safetensors::Dtype;
use serde_json::{Value, json};

use super::{linears, load, program};
use crate::checkpoint::scratch::{Scratch, assert_refused};
use crate::ops::{Source, Tensor, random};

/// Each fixture, what its `down_proj` becomes, and how far a value may be from its makers', as a
/// share of the largest: the rounding of bf16, or of an offset in f16, or none.
const SCHEMES: [(&str, &str, Option<usize>, f32); 9] = [
    ("fp8-static", "bf16", Some(256), 1.0 / 256.0),
    ("fp8-channel", "bf16", Some(256), 1.0 / 256.0),
    ("fp8-blocks", "bf16", Some(128), 1.0 / 256.0),
    ("awq", "u4", None, 0.0),
    ("gptq-4", "q4_0", None, 0.0),
    ("gptq-4-desc-act", "q4_1", None, 1.0 / 2048.0),
    ("gptq-8-v2", "u8", None, 1.0 / 2048.0),
    ("w4a16", "u4", None, 0.0),
    ("w8a16", "q8_0", None, 0.0),
];
/// Between the values of samples.json.
const STRIDE: usize = 211;
const UP: &str = "model.layers.0.mlp.up_proj";

fn scratch(name: &str) -> Scratch {
    Scratch::of(&format!("quantised/{name}"))
}

fn with_setting(name: &str, path: &str, value: Value) -> Scratch {
    let scratch = scratch(name);
    scratch.edit("config.json", |config| {
        *path.split('.').fold(&mut config["quantization_config"], |at, key| &mut at[key]) = value;
    });
    scratch
}

fn with_bytes(name: &str, part: &str, change: impl FnOnce(&mut [u8])) -> Scratch {
    let scratch = scratch(name);
    scratch.edit_tensors(|all| change(&mut all.get_mut(&format!("{UP}.{part}")).unwrap().2));
    scratch
}

fn read_all(scratch: &Scratch) -> crate::Result<()> {
    load(scratch)?.program.matrices().try_for_each(|matrix| matrix.to_f32().map(drop))
}

#[test]
fn matrices_have_the_values_that_their_makers_unpack() {
    for (name, element, fp8_columns, share) in SCHEMES {
        let scratch = scratch(name);
        let samples: BTreeMap<String, Vec<f32>> =
            serde_json::from_slice(&scratch.read("samples.json")).unwrap();
        let program = program(&scratch);
        let down = &linears(&program).last().unwrap().weights[0];
        assert_eq!(
            (&*down.element.to_string(), down.fp8_tile().map(|tile| tile[1])),
            (element, fp8_columns)
        );
        for linear in linears(&program) {
            assert_eq!(linear.input_order.is_some(), name.ends_with("desc-act"));
            for matrix in &linear.weights {
                let read = matrix.to_f32().unwrap();
                let largest = read.iter().fold(0.0, |most, value| value.abs().max(most));
                for (index, wanted) in (0..).step_by(STRIDE).zip(&samples[&matrix.name]) {
                    let column = index % matrix.columns;
                    let place = linear.input_order.as_ref().map_or(column, |order| {
                        order.iter().position(|&other| other as usize == column).unwrap()
                    });
                    let got = read[index - column + place];
                    let name = (name, &matrix.name, index);
                    assert!((got - wanted).abs() <= share * largest, "{name:?}: {got}, {wanted}");
                }
            }
        }
    }
}

#[test]
fn rows_read_the_same_in_any_pieces_and_nothing_is_kept_afterwards() {
    let read = |matrix: &Tensor, rows: std::ops::Range<usize>| {
        let mut bytes = vec![0; rows.len() * matrix.row_bytes()];
        matrix.read_rows(rows, &mut bytes).map(|()| bytes).unwrap()
    };
    for (name, ..) in SCHEMES {
        let scratch = scratch(name);
        for (seed, matrix) in (0..).zip(program(&scratch).matrices()) {
            let cuts = (0..6).map(|cut| random::bits(seed, cut) as usize % matrix.rows);
            let mut cuts = Vec::from_iter(cuts.chain([0, matrix.rows]));
            cuts.sort();
            cuts.dedup();
            let pieces = std::thread::scope(|scope| {
                let start = |&[from, to]: &[usize; 2]| scope.spawn(move || read(matrix, from..to));
                let threads = Vec::from_iter(cuts.array_windows().map(start));
                Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
            });
            if let Source::Packed(packed) = &matrix.source {
                assert!(packed.staging.is_empty());
            }
            assert!(pieces == read(matrix, 0..matrix.rows), "{name}: {}", matrix.name);
        }
    }
}

#[test]
fn a_scheme_that_we_lack_is_refused_by_name() {
    let weights = |key| format!("config_groups.group_0.weights.{key}");
    for (name, path, value, cause) in [
        ("awq", "quant_method", json!("bitsandbytes"), "quantised with bitsandbytes"),
        ("awq", "version", json!("GEMV"), "version is GEMV"),
        ("awq", "bits", json!(8), "bits must be 4, not 8"),
        ("gptq-4", "bits", json!(3), "bits must be 4 or 8, not 3"),
        ("gptq-4", "group_size", json!(16), "group_size must be -1 or a multiple of 32"),
        ("gptq-4", "checkpoint_format", json!("marlin"), "checkpoint_format is marlin"),
        ("gptq-4", "is_marlin_format", json!(true), "Marlin"),
        ("gptq-4", "lm_head", json!(true), "a quantised head"),
        ("gptq-4", "dynamic", json!({"+:.*mlp": {"bits": 8}}), "their own scheme"),
        ("fp8-blocks", "fmt", json!("e5m2"), "fmt is e5m2"),
        ("fp8-blocks", "weight_block_size", json!([1, 32]), "weight_block_size is [1,32]"),
        ("fp8-channel", "format", json!("nvfp4-pack-quantized"), "format is nvfp4"),
        ("fp8-channel", &weights("strategy"), json!("group"), "strategy is group"),
        ("w4a16", &weights("num_bits"), json!(2), "num_bits must be 4 or 8"),
        ("w4a16", "transform_config", json!({"config_groups": {}}), "rotating"),
        ("w8a16", "format", json!("int-quantized"), "format is int-quantized"),
    ] {
        assert_refused(load(&with_setting(name, path, value)), &["config.json", cause]);
    }
    for (name, config, cause) in [
        ("awq", json!("absent"), "q_proj.qweight is quantised"),
        ("fp8-channel", json!("absent"), "q_proj.weight is quantised"),
        ("awq", json!({"load_in_4bit": true}), "quantised with bitsandbytes"),
    ] {
        let unexplained = scratch(name);
        unexplained.configure(json!({"quantization_config": config}));
        assert_refused(load(&unexplained), &[cause]);
    }
}

#[test]
fn reordered_columns_need_their_groups() {
    let gptq = scratch("gptq-4-desc-act");
    gptq.edit_tensors(|tensors| tensors.retain(|name, _| !name.ends_with("down_proj.g_idx")));
    assert_refused(load(&gptq), &["down_proj.g_idx"]);
    let ordered = |by| with_setting("w4a16", "config_groups.group_0.weights.actorder", json!(by));
    assert_refused(load(&ordered("group")), &["down_proj.weight_g_idx"]);
    read_all(&ordered("weight")).unwrap();
}

#[test]
fn the_shape_and_type_of_every_part_are_checked() {
    for (name, ..) in SCHEMES {
        let mut parts = Vec::new();
        scratch(name).edit_tensors(|tensors| parts.extend(tensors.keys().cloned()));
        parts.retain(|part| part.starts_with(UP) && !part.ends_with("input_scale"));
        assert!(parts.len() >= 2);
        for part in parts {
            let (reshaped, retyped) = (scratch(name), scratch(name));
            reshaped.edit_tensors(|tensors| tensors.get_mut(&part).unwrap().1.extend([1; 3]));
            assert_refused(load(&reshaped), &[&part, "config.json implies"]);
            retyped.edit_tensors(|tensors| {
                let (dtype, shape, bytes) = tensors.get_mut(&part).unwrap();
                (*dtype, *bytes) = (Dtype::F8_E5M2, vec![0; shape.iter().product()]);
            });
            assert_refused(load(&retyped), &[&part, "has type F8_E5M2"]);
        }
    }
}

#[test]
fn impossible_scales_groups_and_zeros_are_refused() {
    let damaged = |name, part| with_bytes(name, part, |bytes| bytes[..4].fill(0xff));
    let swapped = with_bytes("gptq-4-desc-act", "g_idx", |bytes| bytes.rotate_left(4));
    let mislabelled = with_setting("gptq-4", "checkpoint_format", json!("gptq_v2"));
    for (scratch, cause) in [
        (damaged("fp8-blocks", "weight_scale_inv"), "weight_scale_inv has the impossible scale"),
        (damaged("awq", "scales"), "up_proj.scales, for group 0 of row 0, has the impossible"),
        (damaged("awq", "scales"), "model.safetensors: tensor"),
        (damaged("gptq-4", "g_idx"), "up_proj.g_idx does not put 128 columns in each group"),
        (damaged("gptq-4", "bias"), "up_proj.bias is not zero"),
        (damaged("w4a16", "weight_shape"), "up_proj.weight_shape is not the [256, 128]"),
        (swapped, "up_proj.weight orders its inputs (g_idx) otherwise"),
        (mislabelled, "qzeros, for group 0 of row 0, has the zero point 7"),
    ] {
        assert_refused(read_all(&scratch), &[cause]);
    }
}

#[test]
fn a_first_zero_point_of_0_borrows_from_its_neighbour_in_version_1() {
    let values = |format, word: u32| {
        let scratch = with_setting("gptq-4-desc-act", "checkpoint_format", json!(format));
        scratch.edit_tensors(|tensors| {
            let zeros = &mut tensors.get_mut(&format!("{UP}.qzeros")).unwrap().2;
            *zeros = word.to_le_bytes().repeat(zeros.len() / 4);
        });
        linears(&program(&scratch)).nth(2).unwrap().weights[1].to_f32().unwrap()
    };
    assert!(values("gptq", 0x8f07_8880 - 0x1111_1111) == values("gptq_v2", 0x8f07_8880));
}
