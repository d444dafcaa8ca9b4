//! What each setting of a request does, and what is refused.

use std::collections::HashSet;

use orihon::{ErrorKind, FinishReason, Message, Model, Request, Token};

use super::{Whole, exactly, fixture, on_cpu, prompt};

const END_OF_TURN: u32 = 2;

fn llama() -> Model {
    on_cpu("llama").load().unwrap()
}

fn id(model: &Model, text: &str) -> u32 {
    let [id] = model.tokenize(text, false).unwrap()[..] else {
        panic!("{text} is no single token")
    };
    id
}

#[test]
fn a_model_describes_itself() {
    let model = on_cpu("mistral").max_context(100).load().unwrap();
    let info = model.info();
    assert_eq!((info.family(), info.vocabulary(), info.context()), ("mistral", 403, 100));
    assert_eq!(info.parameters(), 2 * 403 * 128 + 2 * 128 * (2 * 128 + 2 * 64 + 3 * 224));
    assert!(info.device().ends_with("2 threads)"), "{}", info.device());
}

#[test]
fn a_chat_goes_through_the_template_and_ends_at_the_stop_token() {
    let model = llama();
    let request = Request::chat([Message::user("Hi")]).logit_bias([(END_OF_TURN, 100.0)]);
    let answer = model.generate(&request).unwrap();
    let rendered = model.detokenize(answer.prompt_ids()).unwrap();
    assert_eq!(rendered, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    let answer = Whole::read(answer);
    assert_eq!((answer.ids(), answer.text()), (vec![END_OF_TURN], String::new()));
    assert_eq!(answer.summary.finish_reason(), &FinishReason::StopToken);
    assert_eq!(Whole::of(&model, &request.ignore_eos(true).max_tokens(3)).ids(), [END_OF_TURN; 3]);
}

#[test]
fn a_stop_string_ends_the_text_and_an_unfinished_one_is_released() {
    let model = llama();
    let request = Request::text("x").logit_bias([(id(&model, "a"), 100.0)]).max_tokens(5);
    let stopped = Whole::of(&model, &request.clone().stop(["b", "aaa"]));
    assert_eq!((stopped.text(), stopped.summary.generated_tokens()), (String::new(), 3));
    assert_eq!(stopped.summary.finish_reason(), &FinishReason::StopString("aaa".into()));
    let unfinished = Whole::of(&model, &request.stop(["aab"]));
    assert_eq!(
        unfinished.tokens.iter().map(Token::text).collect::<Vec<_>>(),
        ["", "", "a", "a", "aaa"]
    );
    assert_eq!(unfinished.summary.finish_reason(), &FinishReason::MaxTokens);
}

#[test]
fn a_full_context_is_told_from_a_reached_limit() {
    let model = on_cpu("llama").max_context(40).load().unwrap();
    let reasons = [
        (9, FinishReason::MaxTokens),
        (10, FinishReason::ContextFull),
        (11, FinishReason::ContextFull),
    ];
    for (most, reason) in reasons {
        let summary = Whole::of(&model, &exactly(prompt(1, 30), most)).summary;
        assert_eq!((summary.finish_reason(), summary.generated_tokens()), (&reason, most.min(10)));
    }
}

#[test]
fn seeds_repeat_and_choices_differ() {
    let (model, request) = (llama(), exactly(prompt(1, 9), 12));
    let ids = |answer| Whole::read(answer).ids();
    let choices: Vec<_> =
        model.generate_choices(&request.clone().seed(5), 4).unwrap().into_iter().map(ids).collect();
    assert_eq!(choices[0], Whole::of(&model, &request.clone().seed(5)).ids());
    let others =
        [request.clone().seed(6), request.clone(), request].map(|r| Whole::of(&model, &r).ids());
    assert_eq!(choices.iter().chain(&others).collect::<HashSet<_>>().len(), 7);
}

#[test]
fn draws_follow_the_reported_probabilities() {
    let (model, request) = (llama(), exactly(prompt(2, 5), 1).logprobs(3));
    let draws =
        (0..16).flat_map(|seed| model.generate_choices(&request.clone().seed(seed), 128).unwrap());
    let tokens: Vec<_> = draws.map(|answer| Whole::read(answer).tokens.remove(0)).collect();
    for &(id, logprob) in tokens[0].top_logprobs() {
        let (count, mean) =
            (tokens.iter().filter(|t| t.id() == id).count() as f32, 2048.0 * logprob.exp());
        assert!((count - mean).abs() < 4.0 * mean.sqrt(), "token {id}: {count} draws, not {mean}");
    }
}

#[test]
fn each_filter_at_its_tightest_is_greedy() {
    let (model, request) = (llama(), exactly(prompt(3, 9), 20));
    let greedy = Whole::of(&model, &request.clone().temperature(0.0)).ids();
    for request in [request.clone().top_k(1), request.clone().top_p(0.0), request.min_p(1.0)] {
        assert_eq!(Whole::of(&model, &request).ids(), greedy);
    }
}

#[test]
fn each_penalty_breaks_a_loop() {
    // Left alone, this checkpoint answers 250, 300, 250, 300 and so on.
    let model = on_cpu("qwen3").load().unwrap();
    let request = exactly(vec![79, 51, 3, 344, 108], 8).temperature(0.0);
    let distinct = |request: Request| {
        Whole::of(&model, &request).ids().into_iter().collect::<HashSet<_>>().len()
    };
    assert_eq!(distinct(request.clone()), 2);
    assert!(distinct(request.clone().presence_penalty(2.0)) > 2);
    assert!(distinct(request.clone().frequency_penalty(2.0)) > 2);
    assert_eq!(distinct(request.repetition_penalty(100.0)), 8);
}

#[test]
fn the_context_ends_an_answer_unless_room_is_required() {
    let model = on_cpu("llama").max_context(40).load().unwrap();
    assert_eq!(Whole::of(&model, &exactly(prompt(1, 33), 100)).tokens.len(), 7);
    assert_eq!(Whole::of(&model, &exactly(prompt(1, 40), 0).prompt_logprobs(0)).prompt.len(), 40);
    let too_long = [
        (exactly(prompt(1, 33), 8).require_room(8), "33 tokens and the answer needs 8 more"),
        (exactly(prompt(1, 40), 1), "40 tokens and the answer needs 1 more"),
        (exactly(prompt(1, 41), 0), "has 41 tokens, but the model's maximum context length is 40"),
        (Request::text("a".repeat(5 << 20)), "has at least"),
    ];
    for (request, cause) in too_long {
        let error = model.generate(&request).unwrap_err();
        assert!(
            error.kind() == ErrorKind::ContextLength && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn an_invalid_request_is_refused_by_name_and_disturbs_no_other() {
    let (model, valid) = (llama(), || exactly(prompt(1, 9), 200).seed(1));
    let running = model.generate(&valid()).unwrap();
    let invalid = [
        (valid().temperature(f32::NAN), "temperature must be from 0.0 to 100.0, not NaN"),
        (valid().top_p(1.5), "top_p"),
        (valid().min_p(-0.1), "min_p"),
        (valid().repetition_penalty(0.0), "repetition_penalty"),
        (valid().frequency_penalty(3.0), "frequency_penalty"),
        (valid().presence_penalty(f32::INFINITY), "presence_penalty"),
        (valid().logit_bias([(1, 101.0)]), "logit_bias must"),
        (
            valid().logit_bias([(403, 1.0)]),
            "a token id in logit_bias must be from 0 to 402, not 403",
        ),
        (valid().cache_salt("a".repeat(1025)), "cache_salt"),
        (valid().logprobs(21), "logprobs"),
        (valid().stop([""]), "stop string"),
        (valid().stop(["a"; 65]), "stop strings"),
        (Request::tokens([1, 403]), "a token id in the prompt"),
        (Request::text(""), "the prompt is empty"),
        (Request::chat([]), "messages is empty"),
    ];
    for (request, cause) in invalid {
        let error = model.generate(&request).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause),
            "{error}"
        );
    }
    assert_eq!(Whole::read(running).ids(), Whole::of(&model, &valid()).ids());
}

#[test]
fn invalid_load_options_are_refused_by_name() {
    let invalid = [
        (
            Model::builder("random:smollm2-135m").tokenizer(fixture("llama")),
            "has 403 tokens, but the model has 49152",
        ),
        (on_cpu("llama").threads(0), "threads must be from 1"),
        (
            on_cpu("llama").max_context(4096),
            "context of this model must be from 2 to 2048, not 4096",
        ),
        (on_cpu("llama").memory_limit(1 << 20), "and the limit is 1.0 MiB"),
    ];
    for (builder, cause) in invalid {
        let error = builder.load().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_answer_outlives_its_model_handle() {
    let answer = llama().generate(&exactly(prompt(1, 9), 50)).unwrap();
    assert_eq!(Whole::read(answer).tokens.len(), 50);
}
