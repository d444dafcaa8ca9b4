//! Whole steps of a program on a GPU through wgpu.

mod cache;
pub(super) mod design;
mod experts;
mod head;
mod inputs;
mod layers;
mod product;
mod queue;
mod runner;
mod steps;
mod support;
mod weights;

use std::sync::Arc;

use super::kernel::Kernels;
use crate::backend::shared::Registry;
use crate::backend::survey::Finding;
use crate::backend::{Backend, Stage, StageOptions};
use crate::device::wgpu::{Abilities, Adapter, adapters};
use crate::ops::{Element, Program};
use crate::{Device, Result};

pub struct Wgpu {
    adapter: Adapter,
    pub kernels: Arc<Kernels>,
    weights: Registry<weights::Loaded>,
    /// For reading weights.
    threads: usize,
}

pub fn open(number: usize, threads: usize) -> Result<Box<dyn Backend>> {
    let adapter = Adapter::numbered(number)?;
    if adapter.is_software() {
        tracing::warn!("{} is software: the device `cpu` is far faster", adapter.name());
    }
    Ok(Box::new(Wgpu::new(adapter.abilities()?, adapter, threads)?))
}

/// The best real GPU that can be used. Says why each one before it cannot.
pub fn first_usable(threads: usize) -> Result<Box<dyn Backend>> {
    let opened = super::hardware()?.into_iter().find_map(|adapter| {
        let (name, abilities) = (adapter.name(), adapter.free_bytes().and(adapter.abilities()));
        let opened = abilities.and_then(|abilities| Wgpu::new(abilities, adapter, threads));
        opened.inspect_err(|cause| tracing::warn!("passing over {name}: {cause}")).ok()
    });
    opened.map(|own| Box::new(own) as _).ok_or_else(|| crate::Error::device("wgpu can use no GPU"))
}

pub fn survey() -> Vec<Finding> {
    let finding = |adapter: Adapter| {
        let software = "`auto` never takes a software adapter, since the CPU's kernels are faster";
        let lack = adapter.free_bytes().and(adapter.abilities()).err().map(|lack| lack.to_string());
        let advice = lack.or(adapter.is_software().then(|| software.into()));
        Finding { subject: format!("wgpu:{}", adapter.number), found: adapter.summary(), advice }
    };
    let mut findings = Vec::from_iter(adapters().into_iter().map(finding));
    if findings.is_empty() {
        let (subject, found) = ("wgpu".into(), "no adapter".into());
        findings.push(Finding { subject, found, advice: Some(Adapter::ADVICE.into()) });
    }
    findings
}

impl Wgpu {
    pub fn new(abilities: Abilities, adapter: Adapter, threads: usize) -> Result<Self> {
        let kernels = Arc::new(Kernels::new(adapter.open(abilities)?));
        Ok(Self { adapter, kernels, weights: Registry::default(), threads })
    }
}

impl Backend for Wgpu {
    fn describe(&self) -> String {
        self.adapter.name()
    }

    fn is_invariant(&self) -> bool {
        true
    }

    fn cache_types(&self) -> &'static [Element] {
        &[Element::F16, Element::Bf16, Element::F32]
    }

    fn device(&self) -> Device {
        Device::Wgpu(self.adapter.number)
    }

    fn shares_the_host(&self) -> bool {
        self.adapter.shares_the_host()
    }

    fn free_bytes(&self) -> Result<usize> {
        self.adapter.free_bytes()
    }

    fn prefix_cost(&self) -> f64 {
        30.0
    }

    fn prepare(&self, program: &Program, options: &StageOptions) -> Result<Box<dyn Stage>> {
        Ok(Box::new(steps::WgpuStage::new(self, program, options)?))
    }
}
