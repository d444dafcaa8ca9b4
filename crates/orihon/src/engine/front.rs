//! Opening a model whose layers are on the workers of a swarm.

use super::handle::UNBOUNDED_BYTES;
use super::placing::Placed;
use super::{Engine, ModelBuilder, Speculation};
use crate::Result;
use crate::backend::StageOptions;
use crate::checkpoint::Checkpoint;
use crate::error::require;
use crate::ops::Program;
use crate::swarm::{Chain, Identity};

impl ModelBuilder {
    pub(super) fn is_front(&self) -> bool {
        self.swarm.is_some()
    }

    /// `None` if it has no swarm.
    pub(super) fn place_on_swarm(
        &self,
        engine: &Engine,
        checkpoint: &Checkpoint,
        program: &Program,
        options: &StageOptions,
        vocabulary: usize,
    ) -> Result<Option<Placed>> {
        let Some(swarm) = &self.swarm else { return Ok(None) };
        require!(
            !matches!(self.speculation, Some(Speculation::Draft(_))),
            "a front holds no layers, so it cannot have a draft model; it can guess by `ngram`"
        );
        require!(
            self.kv_type.is_none() && !self.deterministic,
            "the cache's type and determinism are settings of the workers, and not of their front"
        );
        require!(swarm.has_peers(), "a front needs the address of one worker at least");
        let identity = self.identity(checkpoint, program, vocabulary)?;
        let options = StageOptions { memory_limit: UNBOUNDED_BYTES, ..options.clone() };
        let chain = Chain::new(swarm, identity, program, &options)?;
        chain.look_for_workers();
        Ok(Some(Placed {
            outage: Some(Box::new(chain.outage())),
            stage: Box::new(chain),
            driver: engine.distant_driver()?,
            device: "the workers of a swarm".into(),
            weight_bytes: 0,
            least_further: Vec::new(),
        }))
    }

    pub(super) fn identity(
        &self,
        checkpoint: &Checkpoint,
        program: &Program,
        vocabulary: usize,
    ) -> Result<Identity> {
        let quantization = self.quantization.map_or("none".into(), |kind| kind.to_string());
        let pooling = program.pool().map_or("None".into(), |pool| format!("{:?}", pool.pooling));
        Ok(Identity { digest: checkpoint.digest()?, quantization, pooling, vocabulary })
    }
}
