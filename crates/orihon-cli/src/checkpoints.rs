//! `orihon info`, `list` and `pull`: the commands about checkpoints, which compute nothing.

use anyhow::Result;
use clap::Args;
use orihon::internal::{self, Bytes, Description, LocalModel};

use crate::download::builder;
use crate::options::{FormatOptions, MODEL_HELP, TemplateOptions};
use crate::terminal::{inert, note, print};

#[derive(Args)]
pub struct Info {
    #[arg(help = MODEL_HELP)]
    model: String,
    #[command(flatten)]
    formats: FormatOptions,
    #[command(flatten)]
    template: TemplateOptions,
}

impl Info {
    pub fn execute(self) -> Result<()> {
        let settings = self.template.added_to(self.formats.settings());
        let description = internal::describe(&settings.apply(builder(&self.model)))?;
        let Description { family, layers, context, kv_type, token_bytes, .. } = description;
        let Description { path, parameters, formats, chat_template, defaults, .. } = description;
        let weights = Bytes(formats.iter().map(|(_, bytes)| bytes).sum());
        let widened = description.widened_bytes.map_or_else(String::new, |bytes| {
            format!("; {} on the CPU, which widens fp8 to bf16", Bytes(bytes))
        });
        let formats = formats.iter().map(|(name, bytes)| format!("{name} {}", Bytes(*bytes)));
        let (one, all) = (Bytes(token_bytes), Bytes(description.context_bytes));
        let rows = [
            ("Path", path.map_or("none".into(), |path| path.display().to_string())),
            ("Family", format!("{family}, {layers} layers")),
            ("Kind", description.role.into()),
            ("Parameters", count(parameters)),
            ("Weights", format!("{weights} ({}){widened}", Vec::from_iter(formats).join(", "))),
            ("Context", format!("{context} tokens")),
            ("Cache", format!("{one} for each token in {kv_type}, {all} for the whole context")),
            ("Vocabulary", format!("{} tokens", description.vocabulary)),
            ("Chat template", chat_template.unwrap_or("none".into())),
            ("Defaults", if defaults.is_empty() { "none".into() } else { defaults.join(", ") }),
        ];
        rows.iter()
            .try_for_each(|(name, value)| print(format_args!("{name:13}  {}\n", inert(value))))
    }
}

fn count(number: usize) -> String {
    match number {
        ..1_000_000 => number.to_string(),
        1_000_000..1_000_000_000 => format!("{:.1} million", number as f64 / 1e6),
        _ => format!("{:.2} billion", number as f64 / 1e9),
    }
}

pub fn list() -> Result<()> {
    let models = internal::local_models()?;
    if models.is_empty() {
        note(
            "There are no models in the hub's cache or in Ollama's store; `orihon pull` gets one.",
        );
    }
    let width = models.iter().map(|model| model.source.len()).max().unwrap_or(0);
    models.iter().try_for_each(|LocalModel { source, format, bytes }| {
        let (source, size) = (inert(source), Bytes(*bytes as usize).to_string());
        print(format_args!("{source:width$}  {format:11}  {size:>10}\n"))
    })
}

#[derive(Args)]
pub struct Pull {
    /// A hub id: ORG/REPO[@REVISION][:QUANT]
    model: String,
}

impl Pull {
    pub fn execute(self) -> Result<()> {
        print(format_args!("{}\n", internal::pull(&builder(&self.model))?.display()))
    }
}
