//! From a model's options to its seat in an engine.

use std::ops::Range;
use std::sync::Arc;

use super::context::Context;
use super::driver::Terms;
use super::model::{Loaded, Model};
use super::placing::Placed;
use super::request::within;
use super::{
    Engine, EngineBuilder, KvType, ModelBuilder, ModelInfo, Quantization, Request, Task,
    calibration, speculation,
};
use crate::backend::{Backend, StageOptions};
use crate::bytes::Bytes;
use crate::checkpoint::{Checkpoint, Fetch};
use crate::error::require;
use crate::grammar::Grammars;
use crate::model::{self, Architecture};
use crate::ops::{Op, Program, Readout};
use crate::text::Tokenizer;
use crate::{Error, Result, text};

impl ModelBuilder {
    pub(super) fn open_in(self, engine: &Engine) -> Result<Model> {
        if self.engine != EngineBuilder::default() {
            let cause = "the device, threads and memory limit of a model are those of its engine";
            return Err(Error::invalid(cause));
        }
        Request::check_defaults(&self.defaults)?;
        self.check_cache_type(&*engine.backend)?;
        let checkpoint = self.open(self.fetch(self.is_front()))?;
        let architecture = self.architecture(&checkpoint, self.is_front().then_some(0..0))?;
        let task = Task::of(&architecture);
        let Architecture { family, context, short_prompt, mut program, sentences, .. } =
            architecture;
        within("the maximum context of this model", self.max_context, 2..=context)?;
        let ceiling = self.context_ceiling.unwrap_or(context);
        require!(ceiling >= 2, "the maximum context must be at least 2 tokens, not {ceiling}");
        let (tokenizer, template) = text::load(&checkpoint, self.tool_format)?;
        require!(
            self.tool_format.is_none() || template.is_some(),
            "a tool format needs a chat template, and this model has none"
        );
        let rows = program.embedding().map_or(0, |table| table.rows);
        if let Some(path) = &self.tokenizer {
            // Padding and added tokens make the two differ, but only a little.
            let tokens = tokenizer.len();
            if 4 * tokens.abs_diff(rows) > rows {
                let path = path.display();
                return Err(Error::invalid(format!(
                    "the tokenizer {path} has {tokens} tokens, but the model has {rows}"
                )));
            }
        }
        let vocabulary = fit_vocabulary(&mut program, &tokenizer);

        let options = StageOptions {
            kv_type: self.kv_type.map(|kind| kind.0),
            context: self.max_context.unwrap_or(context).min(ceiling),
            deterministic: self.deterministic,
            cache_floor: self.cache_floor,
            cache_cap: self.cache_cap,
            ..StageOptions::within(&engine.pool, &engine.host_pool, engine.ceiling.highest())?
        };
        if self.speculation.is_some() {
            speculation::check_reversible(&program).map_err(|cause| {
                Error::invalid(format!("{} cannot speculate: {cause}", self.name))
            })?;
        }
        #[cfg(feature = "swarm")]
        let distant = self.place_on_swarm(engine, &checkpoint, &program, &options, vocabulary)?;
        #[cfg(not(feature = "swarm"))]
        let distant = None;
        let nearby = || self.place_with_draft(engine, &program, &options, &tokenizer, vocabulary);
        let Placed { stage, driver, device, weight_bytes, outage, least_further } =
            distant.map_or_else(nearby, Ok)?;
        let (limits, needs) = (stage.limits(), stage.needs().clone());
        let kv_type = KvType(stage.footprint().kv_type);
        let calibrate = || calibration::step(limits, &needs.keepings, &tokenizer, vocabulary);
        let calibration = stage.calibrates().then(calibrate).transpose()?;
        let (name, floor_bytes, pinned) = (self.name.clone(), self.cache_floor, self.pinned);
        let guessing = self.speculation.as_ref().map(|kind| kind.guessing(limits));
        let terms = Terms { name, floor_bytes, pinned, guessing, calibration };
        let seat = driver.seat(stage, terms)?;
        let _pins = engine.pin_further(if pinned { &least_further } else { &[] })?;

        let defaults = self.defaults.or(checkpoint.generation().clone());
        let info = ModelInfo {
            family,
            task,
            dimensions: (task == Task::Embed)
                .then(|| Readout::width(&sentences.readout, program.hidden_size)),
            parameters: program.matrices().map(|matrix| matrix.rows * matrix.columns).sum(),
            weight_bytes,
            vocabulary,
            context: Context::new(options.context, limits, needs, seat.allowance()),
            kv_type,
            device,
        };
        self.log(&info, options.context, program.is_encoder());
        if let settings @ [_, ..] = &defaults.in_words()[..] {
            let (name, settings) = (&self.name, settings.join(", "));
            tracing::info!("{name}: where a request says nothing, the model sets {settings}");
        }
        // A front's workers may come later.
        if pinned && !self.starts_asleep && !self.is_front() {
            seat.wake()?;
        }
        let stop_tokens = (0..vocabulary as u32).filter(|&id| tokenizer.is_stop(id)).collect();
        let tokenizer = Arc::new(tokenizer);
        Ok(Model::new(Loaded {
            info,
            grammars: Grammars::new(tokenizer.clone(), vocabulary),
            tokenizer,
            template,
            defaults,
            stop_tokens,
            short_prompt,
            sentences,
            seat,
            outage,
            _pins,
        }))
    }

    #[cfg(not(feature = "swarm"))]
    fn is_front(&self) -> bool {
        false
    }

    pub(super) fn check_cache_type(&self, backend: &dyn Backend) -> Result<()> {
        let Some(kind) = self.kv_type.filter(|kind| !backend.cache_types().contains(&kind.0))
        else {
            return Ok(());
        };
        let known: Vec<_> = backend.cache_types().iter().map(ToString::to_string).collect();
        let (device, known) = (backend.describe(), known.join(", "));
        Err(Error::invalid(format!("{device} has no {kind} cache, only {known}")))
    }

    /// See [`model::build_for`].
    pub(super) fn architecture(
        &self,
        checkpoint: &Checkpoint,
        wanted: Option<Range<usize>>,
    ) -> Result<Architecture> {
        let mut architecture = model::build_for(checkpoint, wanted)?;
        if let Some(Quantization(element)) = self.quantization {
            model::quantise(&mut architecture.program, element)?;
        }
        Ok(architecture)
    }

    pub(super) fn fetch(&self, in_pieces: bool) -> Fetch {
        match (self.offline, in_pieces) {
            (true, _) => Fetch::Nothing,
            (_, true) => Fetch::Pieces,
            _ => Fetch::Missing,
        }
    }

    pub(super) fn open(&self, fetch: Fetch) -> Result<Checkpoint<'_>> {
        let mut checkpoint = Checkpoint::fetching(&self.source, fetch, &*self.on_download)?;
        self.tokenizer.iter().try_for_each(|path| checkpoint.use_tokenizer(path))?;
        self.chat_template.iter().try_for_each(|path| checkpoint.use_chat_template(path))?;
        Ok(checkpoint)
    }

    fn log(&self, info: &ModelInfo, wanted_context: usize, is_encoder: bool) {
        let ModelInfo { family, device, kv_type, .. } = info;
        let (name, context, cache_tokens) = (&self.name, info.context(), info.cache_tokens());
        if self.is_front() {
            return tracing::info!("opened {name} ({family}) on {device}");
        }
        let cache = match is_encoder {
            true => String::new(),
            false => format!(", and {kv_type} cache for up to {cache_tokens} tokens"),
        };
        tracing::info!(
            "opened {name} ({family}, {}) on {device}; a context of {context} tokens{cache}",
            Bytes(info.weight_bytes),
        );
        if context < wanted_context {
            tracing::warn!(
                "{name} has room for a context of {context} tokens, not {wanted_context}: more \
                 memory or a smaller type of cache would raise it"
            );
        }
    }
}

/// Keeps the head from picking rows that are no tokens, and returns how many are.
pub fn fit_vocabulary(program: &mut Program, tokenizer: &Tokenizer) -> usize {
    let vocabulary = program.embedding().map_or(0, |table| table.rows).min(tokenizer.len());
    if let Some(Op::Head(head)) = program.ops.last_mut() {
        head.vocabulary = vocabulary;
    }
    vocabulary
}
