//! GGUF files, Ollama's store, the options that replace a model's own files, `info` and `list`.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use orihon::{Message, Request, Token};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::server::{Server, serve};
use crate::support::{
    QWEN3, Variant, fails, library_text, library_tokens, on_cpu, orihon, succeeds,
};

const GGUF: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/qwen3.gguf");
const LIBRARY: &str = "registry.ollama.ai/library";

fn greedy(request: Request, tokens: usize) -> String {
    library_text(QWEN3, &request.temperature(0.0).max_tokens(tokens))
}

fn run(args: &[&str]) -> Command {
    on_cpu(&[&["run"], args, &["--temperature=0", "--max-tokens=12"]].concat())
}

struct Store(TempDir);

impl Store {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// `name` is the manifest's path. The model comes with the `others` layers.
    fn add(&self, name: &str, others: &[(&str, &str)]) -> &Self {
        let (blobs, manifest) =
            (self.0.path().join("blobs"), self.0.path().join("manifests").join(name));
        fs::create_dir_all(&blobs).unwrap();
        fs::create_dir_all(manifest.parent().unwrap()).unwrap();
        let others = others.iter().map(|&(kind, content)| (kind, content.into()));
        let layers = others.chain([("model", fs::read(GGUF).unwrap())]).map(|(kind, content)| {
            let digest = format!("{:064x}", fs::read_dir(&blobs).unwrap().count());
            fs::write(blobs.join(format!("sha256-{digest}")), content).unwrap();
            json!({"mediaType": format!("application/vnd.ollama.image.{kind}"),
                "digest": format!("sha256:{digest}")})
        });
        fs::write(&manifest, json!({"layers": Value::from_iter(layers)}).to_string()).unwrap();
        self
    }

    fn around(&self, mut command: Command) -> Command {
        command.env("OLLAMA_MODELS", self.0.path()).env("HF_HUB_CACHE", self.0.path());
        command
    }
}

#[test]
fn a_gguf_file_chats_as_the_folder_that_it_was_made_from() {
    let expected = greedy(Request::chat([Message::user("Hi")]), 12);
    assert_eq!(succeeds(&mut run(&[GGUF, "Hi"])).stdout, expected + "\n");
}

#[test]
fn a_template_and_a_tokenizer_replace_the_files_own() {
    let files = Variant::of(QWEN3)
        .edit("chat_template.jinja", |text| *text = b"Q: {{ messages[0].content }}".into());
    let template = format!("{}/chat_template.jinja", files.path());
    let answer = succeeds(&mut run(&[GGUF, "Hi", "--chat-template", &template])).stdout;
    assert_eq!(answer, greedy(Request::text("Q: Hi"), 12) + "\n");

    let unknown = format!("{}/unknown.gguf", files.path());
    let mut bytes = fs::read(GGUF).unwrap();
    let rule = bytes.windows(5).position(|name| name == b"gpt-2").unwrap();
    bytes[rule + 4] = b'9';
    fs::write(&unknown, bytes).unwrap();
    fails(&mut run(&[&unknown, "Hi"]), "tokenizer.ggml.pre is gpt-9");
    let answer = succeeds(&mut run(&[&unknown, "Hi", "--raw", "--tokenizer", QWEN3])).stdout;
    assert_eq!(answer, greedy(Request::text("Hi"), 12));
}

#[test]
fn an_ollama_model_has_its_system_prompt_and_parameters() {
    let chat = |system: &str, tokens| {
        greedy(Request::chat([Message::system(system), Message::user("Hi")]), tokens)
    };
    let whole = chat("Be brief.", 12);
    let (at, stop) = whole
        .char_indices()
        .skip(3)
        .find(|&(at, c)| whole.find(c) == Some(at) && c.is_ascii())
        .unwrap();
    let parameters = json!({"temperature": 0, "num_predict": 12, "num_ctx": 512}).to_string();
    let stopping = json!({"temperature": 0, "num_predict": -1, "stop": [stop]}).to_string();
    let (store, system) = (Store::new(), ("system", "Be brief."));
    store.add(
        &format!("{LIBRARY}/m/latest"),
        &[system, ("params", &parameters), ("messages", "[]")],
    );
    store.add("hf.co/org/m/Q8_0", &[system, ("params", &stopping), ("template", "{{ .Prompt }}")]);
    let answer = |args: &[&str]| succeeds(&mut store.around(on_cpu(&[&["run"], args].concat())));

    let plain = answer(&["ollama:m", "Hi"]);
    assert_eq!(plain.stdout, format!("{whole}\n"));
    for unused in ["num_ctx is not supported", "has messages, which is not supported"] {
        assert!(plain.stderr.contains(unused), "{plain:?}");
    }
    let own = answer(&["ollama:library/m:latest", "Hi", "--system=Other.", "--max-tokens=20"]);
    assert_eq!(own.stdout, chat("Other.", 20) + "\n");
    assert_eq!(answer(&["ollama:hf.co/org/m:q8_0", "Hi"]).stdout, format!("{}\n", &whole[..at]));
}

#[test]
fn a_fault_in_ollamas_store_is_named() {
    let store = Store::new();
    store.add(&format!("{LIBRARY}/gone/latest"), &[]);
    store.add(&format!("{LIBRARY}/tuned/latest"), &[("adapter", "")]);
    store.add(&format!("{LIBRARY}/hot/latest"), &[("params", r#"{"repeat_penalty": -1}"#)]);
    fs::write(store.0.path().join(format!("manifests/{LIBRARY}/hot/cut")), "{").unwrap();
    fs::remove_file(store.0.path().join(format!("blobs/sha256-{:064x}", 0))).unwrap();
    for (source, cause) in [
        ("ollama:none", "(found: ollama:gone:latest, ollama:hot:cut"),
        ("ollama:gone", "which is missing; pull it again"),
        ("ollama:tuned", "layers has a LoRA adapter"),
        ("ollama:hot", "repeat_penalty must be"),
        ("ollama:hot:cut", "cut: is not a valid JSON object"),
    ] {
        fails(&mut store.around(orihon(&["info", source])), cause);
    }
}

#[test]
fn info_gives_the_formats_and_the_memory() {
    let info = |args: &[&str]| succeeds(&mut orihon(&[&["info"], args].concat())).stdout;
    // Two layers, with keys and values for two heads of 128.
    let cache = "2.0 KiB for each token in f16, 4.0 MiB for the whole context";
    for source in [GGUF, QWEN3] {
        let text = info(&[source]);
        for line in ["qwen3, 2 layers", "(bf16 554.4 KiB)", "2048 tokens", "403 tokens", cache] {
            assert!(text.contains(line), "no {line:?} in {text}");
        }
    }
    let text = info(&[QWEN3, "--quantize=q8_0", "--kv-type=q8_0"]);
    assert!(text.contains("(q8_0 294.5 KiB)") && text.contains("1.1 KiB for each"), "{text}");
    assert!(info(&["random:llama-3-8b"]).contains("8.03 billion"));
    let text = info(&[QWEN3, "--quantize=fp8"]);
    assert!(text.contains("(fp8 ") && text.contains("554.4 KiB on the CPU"), "{text}");
}

#[test]
fn list_shows_what_is_here_and_pull_takes_only_hub_ids() {
    let store = Store::new();
    let list = || succeeds(&mut store.around(orihon(&["list"])));
    assert!(list().stdout.is_empty() && list().stderr.contains("no models"));
    store.add(&format!("{LIBRARY}/m/1b"), &[]).add("registry.ollama.ai/me/m/latest", &[]);
    let expected = "ollama:m:1b GGUF 567.5 KiB ollama:me/m:latest GGUF 567.5 KiB";
    assert_eq!(Vec::from_iter(list().stdout.split_whitespace()).join(" "), expected);
    fails(&mut orihon(&["pull", GGUF]), "is not a hub id");
    fails(&mut store.around(orihon(&["pull", "org/model"])), "unset HF_HUB_OFFLINE");
}

#[test]
fn with_no_model_serve_offers_what_list_shows_and_opens_it_on_first_use() {
    let store = Store::new();
    store.add(&format!("{LIBRARY}/bad/latest"), &[("adapter", "")]);
    store.add(&format!("{LIBRARY}/broken/latest"), &[("params", "{")]);
    store.add(&format!("{LIBRARY}/m/1b"), &[]).add(&format!("{LIBRARY}/n/1b"), &[]);
    let server = Server::spawn(store.around(serve(&["--max-context=99"])));
    let listed = succeeds(&mut store.around(orihon(&["list"]))).stdout;
    let listed: Value = listed.lines().map(|line| line.split(' ').next().unwrap()).collect();
    assert_eq!((server.listed(), server.committed()), (listed, 0));
    let context = |name| server.get(&format!("/v1/models/{name}")).json()["max_model_len"].take();
    assert_eq!(context("ollama:m:1b"), Value::Null);

    server.complete(json!({"model": "ollama:broken:latest"})).error(500, "JSON");
    let text = server.complete(json!({"model": "ollama:m:1b"})).first_choice()["text"].take();
    assert_eq!(text, greedy(Request::text("Hello").ignore_eos(true), 8));
    assert!(server.states().ends_with("ollama:m:1b awake, ollama:n:1b asleep"));
    server.load(json!({"model": "ollama:n:1b", "max_context": 50})).json();
    assert_eq!([context("ollama:m:1b"), context("ollama:n:1b")], [99, 50]);
}

#[test]
fn with_no_model_serve_never_asks_the_hub() {
    let (store, hub) = (Store::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = store.around(serve(&["--allow-load"]));
    command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
    command.env_remove("HF_HUB_OFFLINE").env("NO_PROXY", "*");
    let server = Server::spawn(command);
    server.complete(json!({"model": "org/model"})).error(404, "this server has none");
    server.load(json!({"model": "m", "source": "org/model"})).error(400, "org/model");
    hub.set_nonblocking(true).unwrap();
    assert!(hub.accept().is_err());
}

#[test]
fn rows_of_the_embedding_beyond_the_tokenizer_are_never_sampled() {
    let padded = Variant::of(QWEN3).edit("tokenizer.json", |bytes| {
        let mut file: Value = serde_json::from_slice(bytes).unwrap();
        file["model"]["merges"] = json!([]);
        let vocab = file["model"]["vocab"].as_object_mut().unwrap();
        vocab.retain(|_, id| id.as_u64().unwrap() < 259);
        *bytes = file.to_string().into();
    });
    let request = Request::text("Hi").temperature(100.0).seed(0).ignore_eos(true).max_tokens(100);
    let highest = |source| library_tokens(source, &request).iter().map(Token::id).max().unwrap();
    assert!(highest(padded.path()) < 259 && highest(QWEN3) >= 259);
}

#[test]
fn sampling_defaults_are_logged_and_fill_in_only_what_is_left_out() {
    let model = Variant::of(QWEN3)
        .set("generation_config.json", "top_k", 1)
        .set("generation_config.json", "max_length", 4)
        .set("tokenizer_config.json", "model_max_length", 1e30);
    let hot =
        ["run", model.path(), "Hi", "--raw", "--max-tokens=12", "--temperature=9", "--seed=0"];
    let narrowed = succeeds(on_cpu(&hot).env("ORIHON_LOG", "info"));
    assert_eq!(narrowed.stdout, greedy(Request::text("Hi"), 12));
    assert!(narrowed.stderr.contains("the model sets top_k 1"), "{narrowed:?}");
    assert_ne!(succeeds(on_cpu(&hot).arg("--top-k=0")).stdout, narrowed.stdout);
}
