//! What Orihon has in place of other engines' flags, for which clap's guesses mislead.

use std::env;

use clap::error::{ContextKind, ContextValue, Error, ErrorKind};

const FLAGS: [(&[&str], &str); 10] = [
    (&["--max-model-len", "--ctx-size", "-c"], "use --max-context"),
    (&["--gpu-memory-utilization"], "use --memory-limit, with a size such as 20GiB"),
    (&["--kv-cache-dtype", "--cache-type-k", "--cache-type-v", "-ctk", "-ctv"], "use --kv-type"),
    (&["--served-model-name", "--alias", "-a"], "give `serve` the model as NAME=MODEL"),
    (&["--model", "-m"], "give MODEL without a flag"),
    (
        &["--max-tokens", "--n-predict", "-n"],
        "use --max-tokens of `run`, or max_tokens in --config",
    ),
    (
        &["--temp", "--temperature", "--top-p", "--top-k", "--min-p"],
        "use --temperature and the like of `run`, or those keys in --config",
    ),
    (
        &["--n-gpu-layers", "--gpu-layers", "-ngl"],
        "--device auto gives a GPU as many layers as fit",
    ),
    (&["--tensor-parallel-size", "--tensor-split"], "--device cuda:0,cuda:1 splits the layers"),
    (
        &["--enable-auto-tool-choice", "--enable-prefix-caching", "--jinja", "--flash-attn"],
        "leave it out: that is always on",
    ),
];

pub fn with_counterpart(mut error: Error) -> Error {
    let given = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    // Of `-ngl`, clap names only `-n`.
    let mut words = env::args_os().filter_map(|word| word.into_string().ok());
    let whole = words.find(|word| !given.starts_with("--") && word.starts_with(&given));
    let given = whole.unwrap_or(given);
    let known = FLAGS.iter().find(|(flags, _)| flags.contains(&&*given));
    if let Some((_, tip)) = known.filter(|_| error.kind() == ErrorKind::UnknownArgument) {
        error.remove(ContextKind::SuggestedArg);
        error.remove(ContextKind::Usage);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}
