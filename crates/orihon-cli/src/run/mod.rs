//! `orihon run`: one answer, or a chat.

mod chat;
mod interrupt;
mod show;

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, ensure};
use clap::Args;
use orihon::{Message, Model, Request, internal};

use crate::options::{GeneratorOptions, MODEL_HELP, TemplateOptions};
use crate::terminal::note;

/// At 1, the distribution as it is, small models soon wander into nonsense.
const MODERATE_TEMPERATURE: f32 = 0.4;

#[derive(Args)]
pub struct Run {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Without it, chat if stdin is a terminal, or else read the prompt from stdin
    prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "chat_template")]
    raw: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    options: GeneratorOptions,
    #[command(flatten)]
    template: TemplateOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
struct Sampling {
    /// End an answer after this many tokens [default: at the end of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: the checkpoint's, or else 0.4]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Draw among this many of the likeliest tokens; 0 means all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Leave out tokens under this share of the likeliest one's probability
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Make the answer repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let prompt = self.single_prompt()?;
        let settings = self.template.added_to(self.options.settings());
        let model = self.options.loading.load_with(&self.model, &settings)?;
        note(format_args!("Running on {}", model.info().device()));
        let system = self.system.map(Message::system);
        let request = match prompt {
            None => return chat::converse(&model, &self.sampling, system),
            Some(prompt) if self.raw => Request::text(prompt),
            Some(prompt) => Request::chat(system.into_iter().chain([Message::user(prompt)])),
        };
        // Reading it would hang wherever a parent process leaves an idle pipe.
        #[cfg(unix)]
        if !io::stdin().is_terminal()
            && rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|bytes| bytes > 0)
        {
            tracing::warn!("stdin is not read; to use it, give PROMPT as --system instead");
        }
        let answer = model.generate(&self.sampling.apply(request, &model))?;
        show::answer(&model, answer, self.raw)?;
        Ok(())
    }

    /// `None` for a chat.
    fn single_prompt(&self) -> Result<Option<String>> {
        let prompt = match &self.prompt {
            Some(prompt) => prompt.clone(),
            None if io::stdin().is_terminal() => {
                ensure!(!self.raw, "--raw needs a PROMPT, since a chat uses the chat template");
                return Ok(None);
            }
            None => io::read_to_string(io::stdin()).context("cannot read the prompt from stdin")?,
        };
        ensure!(!prompt.is_empty(), "the prompt is empty: give it as an argument, or on stdin");
        Ok(Some(prompt))
    }
}

impl Sampling {
    fn apply(&self, request: Request, model: &Model) -> Request {
        let temperature = self.temperature.or(internal::default_temperature(model));
        let request = request.temperature(temperature.unwrap_or(MODERATE_TEMPERATURE));
        let request = self.max_tokens.into_iter().fold(request, Request::max_tokens);
        let request = self.top_p.into_iter().fold(request, Request::top_p);
        let request = self.top_k.into_iter().fold(request, Request::top_k);
        let request = self.min_p.into_iter().fold(request, Request::min_p);
        self.seed.into_iter().fold(request, Request::seed)
    }
}
