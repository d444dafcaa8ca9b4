//! The fields of OpenAI, Anthropic, vLLM, llama.cpp and Ollama that we do not honour. Those that
//! would change an answer are refused.

use super::fields::Unsupported;

/// Wherever tokens are generated.
pub const GENERATION: &[Unsupported] = &[
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("dry_multiplier", &["0"]),
    ("dynatemp_range", &["0"]),
    ("format", &[r#""""#]),
    ("include_stop_str_in_output", &["false"]),
    ("length_penalty", &["1"]),
    ("logits_processors", &["[]"]),
    ("min_tokens", &["0"]),
    ("mirostat", &["0"]),
    ("n_predict", &["-1"]),
    ("num_predict", &["-1"]),
    ("prompt_logprobs", &[]),
    ("repeat_penalty", &["1"]),
    ("return_token_ids", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("spaces_between_special_tokens", &["true"]),
    ("stop_token_ids", &["[]"]),
    ("structural_tag", &[]),
    ("truncate_prompt_tokens", &[]),
    ("typical_p", &["1"]),
    ("use_beam_search", &["false"]),
    ("xtc_probability", &["0"]),
];

pub const COMPLETION: &[Unsupported] =
    &[("add_special_tokens", &["true"]), ("prompt_embeds", &[]), ("suffix", &[r#""""#])];

pub const CHAT: &[Unsupported] = &[
    ("add_special_tokens", &["false"]),
    ("audio", &[]),
    ("echo", &["false"]),
    ("modalities", &[r#"["text"]"#]),
    ("verbosity", &[r#""medium""#]),
    ("web_search_options", &[]),
];

pub const RESPONSES: &[Unsupported] = &[
    ("background", &["false"]),
    ("context_management", &["[]"]),
    ("conversation", &[]),
    ("prompt", &[]),
    ("truncation", &[r#""disabled""#]),
];

pub const MESSAGES: &[Unsupported] = &[("container", &[]), ("mcp_servers", &["[]"])];

/// Wherever a chat template is run.
pub const TEMPLATE: &[Unsupported] = &[("chat_template", &[]), ("documents", &["[]"])];

/// What came before tools.
pub const FUNCTIONS: &[Unsupported] =
    &[("function_call", &[r#""none""#, r#""auto""#]), ("functions", &["[]"])];

pub const CHAT_MESSAGE: &[Unsupported] = &[("audio", &[]), ("function_call", &[])];

/// Where the reply has room for one answer and no logprobs.
pub const PLAIN_ANSWER: &[Unsupported] =
    &[("logprobs", &["false"]), ("n", &["1"]), ("response_format", &[]), ("top_logprobs", &["0"])];

/// These of OpenAI's are skipped without a word, since they have no bearing on the answer.
pub const OPENAI_BOOKKEEPING: &[&str] = &[
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

pub const ANTHROPIC_BOOKKEEPING: &[&str] =
    &["cache_control", "inference_geo", "metadata", "service_tier", "speed"];
