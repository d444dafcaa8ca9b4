//! The fields of OpenAI, vLLM and llama.cpp that would change an answer, and that we cannot honour.

use crate::server::fields::Unsupported;

/// On both kinds of completion.
pub const GENERATION: &[Unsupported] = &[
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("dry_multiplier", &["0"]),
    ("dynatemp_range", &["0"]),
    ("grammar", &[r#""""#]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("include_stop_str_in_output", &["false"]),
    ("json_schema", &[]),
    ("length_penalty", &["1"]),
    ("logits_processors", &["[]"]),
    ("min_tokens", &["0"]),
    ("mirostat", &["0"]),
    ("n_predict", &["-1"]),
    ("prompt_logprobs", &[]),
    ("repeat_penalty", &["1"]),
    ("response_format", &[r#"{"type": "text"}"#]),
    ("return_token_ids", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("spaces_between_special_tokens", &["true"]),
    ("stop_token_ids", &["[]"]),
    ("structural_tag", &[]),
    ("structured_outputs", &[]),
    ("truncate_prompt_tokens", &[]),
    ("typical_p", &["1"]),
    ("use_beam_search", &["false"]),
    ("xtc_probability", &["0"]),
];

pub const COMPLETION: &[Unsupported] =
    &[("add_special_tokens", &["true"]), ("prompt_embeds", &[]), ("suffix", &[r#""""#])];

pub const CHAT: &[Unsupported] = &[
    ("add_generation_prompt", &["true"]),
    ("add_special_tokens", &["false"]),
    ("audio", &[]),
    ("echo", &["false"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("modalities", &[r#"["text"]"#]),
    ("reasoning_effort", &[]),
    ("tool_choice", &[r#""none""#, r#""auto""#]),
    ("verbosity", &[r#""medium""#]),
    ("web_search_options", &[]),
];

/// Wherever messages go through the chat template.
pub const TEMPLATE: &[Unsupported] = &[
    ("chat_template", &[]),
    ("chat_template_kwargs", &["{}"]),
    ("continue_final_message", &["false"]),
    ("documents", &["[]"]),
    ("functions", &["[]"]),
    ("tools", &["[]"]),
];

pub const MESSAGE: &[Unsupported] =
    &[("audio", &[]), ("function_call", &[]), ("tool_call_id", &[]), ("tool_calls", &["[]"])];
