//! `run`, `bench` and `doctor` without a terminal.

use std::io;

use orihon::{Message, Request};
use serde_json::{Value, json};

use crate::support::{LLAMA, Variant, fails, finish, library_text, on_cpu, orihon, succeeds};

#[test]
fn run_prints_the_answer_and_only_notes_on_stderr() {
    let args =
        ["run", LLAMA, "Hi", "--system", "Be brief.", "--max-tokens", "9", "--temperature", "0"];
    let ended = succeeds(&mut on_cpu(&args));
    let request = Request::chat([Message::system("Be brief."), Message::user("Hi")]);
    assert_eq!(ended.stdout, library_text(LLAMA, &request.max_tokens(9).temperature(0.0)) + "\n");
    let notes: Vec<_> = ended.stderr.lines().collect();
    assert!(
        matches!(notes[..], [device, rate] if device.contains("CPU") && rate.contains("tokens/s"))
    );
}

#[test]
fn run_raw_continues_stdin_with_each_setting() {
    let base = || Request::text("Hello\n").max_tokens(40).seed(3);
    let opinionated = Variant::of(LLAMA).set("generation_config.json", "temperature", 1.7);
    for (model, flags, request) in [
        (LLAMA, &[][..], base().temperature(0.4)),
        (opinionated.path(), &[], base().temperature(1.7)),
        (LLAMA, &["--temperature=2", "--top-k=3"], base().temperature(2.0).top_k(3)),
        (LLAMA, &["--temperature=2", "--top-p=0.2"], base().temperature(2.0).top_p(0.2)),
        (LLAMA, &["--temperature=2", "--min-p=0.5"], base().temperature(2.0).min_p(0.5)),
    ] {
        let mut command = on_cpu(&["run", model, "--raw", "--max-tokens=40", "--seed=3"]);
        let ended = finish(command.args(flags), b"Hello\n");
        assert_eq!(ended.stdout, library_text(LLAMA, &request), "{flags:?}: {ended:?}");
    }
}

#[test]
#[cfg(unix)]
fn run_says_when_it_leaves_stdin_unread() {
    let ended = finish(&mut on_cpu(&["run", LLAMA, "Summarise", "--max-tokens=1"]), b"Some notes");
    assert!(ended.stderr.contains("stdin is not read"), "{ended:?}");
}

#[test]
fn a_flag_of_another_engine_gets_its_counterpart() {
    for (flag, tip) in [
        ("--max-model-len=9", "use --max-context"),
        ("--top-p=0.5", "in --config"),
        ("-m", "without a flag"),
        ("-ngl", "as many layers"),
    ] {
        fails(&mut on_cpu(&["serve", LLAMA, flag]), tip);
    }
}

#[test]
fn one_models_tokenizer_is_not_given_to_several() {
    fails(&mut on_cpu(&["serve", LLAMA, "b=random:tiny", "--tokenizer", LLAMA]), "a single MODEL");
}

#[test]
fn run_says_when_the_context_ends_an_answer() {
    let args = ["run", LLAMA, "Hi", "--raw", "--temperature=0", "--max-context=8"];
    assert!(succeeds(&mut on_cpu(&args)).stderr.contains("context of 8 tokens is full"));
}

#[test]
fn run_refuses_bad_input() {
    let unknown = Variant::of(LLAMA).set("config.json", "model_type", "abacus").set(
        "config.json",
        "architectures",
        json!(["Abacus"]),
    );
    let broken = Variant::of(LLAMA).edit("tokenizer.json", |bytes| bytes.truncate(99));
    for (args, cause) in [
        (&[LLAMA][..], "prompt is empty"),
        (&[LLAMA, "Hi", "--raw", "--system", "a"], "--system"),
        (&[LLAMA, "Hi", "--temperature", "-1"], "temperature must be"),
        (&[LLAMA, "Hi", "--max-context", "4"], "maximum context length is 4"),
        (&[LLAMA, "Hi", "--max-context", "4096"], "2048"),
        (&[LLAMA, "Hi", "--memory-limit", "lots"], "600MiB"),
        (&[LLAMA, "Hi", "--memory-limit", "1KiB"], "memory"),
        (&[LLAMA, "Hi", "--kv-type", "f7"], "bf16"),
        (&["./no/such/folder", "Hi"], "no/such/folder"),
        (&[unknown.path(), "Hi"], "bacus"),
        (&[broken.path(), "Hi"], "tokenizer.json"),
    ] {
        fails(&mut on_cpu(&[&["run"], args].concat()), cause);
    }
    fails(&mut orihon(&["run", LLAMA, "Hi", "--device", "abacus"]), "cuda:N");
    fails(&mut orihon(&["run", LLAMA, "Hi", "--threads", "0"]), "--threads");
    fails(on_cpu(&["run", LLAMA, "Hi"]).env("ORIHON_LOG", "orihon=loud"), "ORIHON_LOG");
    let not_text = finish(&mut on_cpu(&["run", LLAMA]), b"\xff");
    assert!(not_text.code == Some(1) && not_text.stderr.contains("UTF-8"), "{not_text:?}");
}

#[test]
fn closed_pipes_cause_no_panic() {
    let closed = || io::pipe().unwrap().1;
    let run = || on_cpu(&["run", LLAMA, "Hi", "--max-tokens=4"]);
    for mut command in [run(), on_cpu(&["bench", "model", LLAMA]), orihon(&["doctor"])] {
        let output = command.stdout(closed()).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to stdout"));
    }
    assert!(run().env("RUST_LOG", "info").stderr(closed()).output().unwrap().status.success());
}

#[test]
fn bench_reports_each_workload_as_json() {
    let flags = ["--streams=2,3", "--output-tokens=4", "--rounds=3", "--kv-type=f32", "--json"];
    let ended = succeeds(on_cpu(&["bench", "model", LLAMA]).args(flags));
    let report: Value = serde_json::from_str(&ended.stdout).unwrap();
    assert_eq!(report["kv_type"], "f32");
    let rows = report["rows"].as_array().unwrap();
    let shape = |row: &Value| {
        json!([row["row"], row["streams"], row["prompt_tokens"], row["output_tokens"]])
    };
    let expected = json!([
        ["prefill", 1, 512, 1],
        ["decode", 1, 16, 4],
        ["batch", 2, 16, 4],
        ["batch", 3, 16, 4]
    ]);
    assert_eq!(rows.iter().map(shape).collect::<Value>(), expected);
    for rate in rows.iter().map(|row| &row["tokens_per_second"]) {
        let rates = ["min", "median", "max"].map(|key| rate[key].as_f64().unwrap());
        assert!(
            rates[0] > 0.0 && rates.is_sorted() && rate["rounds"].as_array().unwrap().len() == 3
        );
    }
}

#[test]
fn bench_prints_a_table_of_the_chosen_rows() {
    let args = ["bench", "model", "random:tiny", "--rows=prefill", "--prefill-tokens=8,20"];
    let table = succeeds(&mut on_cpu(&args)).stdout;
    let cells: Vec<Vec<_>> =
        table.lines().map(|line| line.split_whitespace().take(3).collect()).collect();
    assert_eq!(
        cells,
        [["row", "streams", "prompt"], ["prefill", "1", "8"], ["prefill", "1", "20"]]
    );
}

#[test]
fn bench_times_streams_without_their_prefill_if_the_cache_holds_them() {
    let bench = |streams| {
        let flags =
            ["--rows=batch-decode", "--prompt-tokens=512", "--output-tokens=4", "--rounds=1"];
        let mut command = on_cpu(&["bench", "model", LLAMA, "--memory-limit=8MiB", streams]);
        command.args(flags);
        command
    };
    let table = succeeds(&mut bench("--streams=3")).stdout;
    let cells = Vec::from_iter(table.lines().nth(1).unwrap().split_whitespace().take(4));
    assert_eq!(cells, ["batch-decode", "3", "512", "4"]);
    fails(bench("--streams=40").arg("--json"), "does not hold 40 prompts");
}

#[test]
fn speculation_changes_no_answer() {
    let run = || on_cpu(&["run", LLAMA, "Hi", "--raw", "--seed=1", "--max-tokens=40"]);
    let plain = succeeds(&mut run());
    let [ngram, draft] = ["ngram", LLAMA].map(|how| succeeds(run().args(["--speculate", how])));
    assert!(ngram.stdout == plain.stdout && draft.stdout == plain.stdout);
    assert!(draft.stderr.contains("guessed") && !plain.stderr.contains("guessed"), "{draft:?}");
    assert_eq!(succeeds(run().arg("--deterministic")).stdout, plain.stdout);
    fails(run().arg("--speculate=./gone"), "./gone cannot draft for");
}

#[test]
fn bench_refuses_what_it_cannot_measure() {
    for (flags, cause) in [
        (&["--prefill-tokens=2048"][..], "context is 2048"),
        (&["--rows=decode", "--streams=4"], "--streams has no effect"),
        (&["--rows=prefill", "--speculate=ngram"], "--speculate has no effect"),
        (&["--output-tokens=1"], "--output-tokens"),
        (&["--rounds=0"], "--rounds"),
    ] {
        fails(on_cpu(&["bench", "model", LLAMA]).args(flags), cause);
    }
}

#[test]
fn bench_attention_reports_the_chosen_rows() {
    let bench = || on_cpu(&["bench", "attention", "--rows=decode 1x4096"]);
    let report: Value = serde_json::from_str(&succeeds(bench().arg("--json")).stdout).unwrap();
    let [row] = &report["rows"].as_array().unwrap()[..] else { panic!("{report}") };
    let bytes = row["seconds"].as_f64().unwrap() * row["bytes_per_second"].as_f64().unwrap();
    assert_eq!(bytes.round(), 4096.0 * 8.0 * 128.0 * 2.0 * 2.0);
    let table = succeeds(&mut bench()).stdout;
    assert!(table.lines().nth(1).unwrap().starts_with("decode 1x4096 "), "{table}");
    fails(&mut on_cpu(&["bench", "attention", "--rows=nothing"]), "decode 1x4096");
}

#[test]
fn doctor_surveys_and_checks() {
    let survey = succeeds(&mut orihon(&["doctor"])).stdout;
    assert!(survey.contains("CPU") && !survey.contains("checks passed"), "{survey}");
    let checked = succeeds(&mut on_cpu(&["doctor", "--check"])).stdout;
    assert!(checked.contains("\nok ") && checked.contains("checks passed on CPU"), "{checked}");
    assert!(checked.contains("\nok   attention, seed 00"), "{checked}");
    fails(&mut on_cpu(&["doctor"]), "--check");
}

#[test]
#[cfg(unix)]
fn bash_completes_a_flag_with_the_script() {
    let script = succeeds(&mut orihon(&["completions", "bash"])).stdout;
    let typed =
        "COMP_WORDS=(orihon serve --memory-l); COMP_CWORD=2; _orihon orihon --memory-l serve";
    let input = format!("{script}\n{typed}; echo \"${{COMPREPLY[@]}}\"");
    let ended = finish(&mut std::process::Command::new("bash"), input.as_bytes());
    assert_eq!(ended.stdout, "--memory-limit\n");
}
