//! Reads a `quantization_config`, and refuses by name each scheme that we lack.

use serde_json::{Value, json};

use super::{FP8_BLOCK, GROUP_UNIT, Integers, Scheme};
use crate::Result;
use crate::checkpoint::Json;
use crate::ops::Packing;

const KEY: &str = "quantization_config";
const SUPPORTED: &str = "the methods supported are fp8, compressed-tensors, awq, gptq and mxfp4";
/// What the packing is called, in one writer's configs or another's.
const FORMAT_KEYS: [&str; 3] = ["checkpoint_format", "format", "version"];

impl Scheme {
    /// `None` if the model's `config` says nothing of quantisation.
    pub fn read(config: &Json) -> Result<Option<Self>> {
        let unsupported = |key, method: &str| {
            let problem = format!("says that the weights are quantised with {method}");
            Err(config.fault(key, format!("{problem}; {SUPPORTED}")))
        };
        if config.has("quantization") {
            return unsupported("quantization", "MLX");
        }
        let Some(settings) = &config.child(KEY)? else { return Ok(None) };
        let method = settings.get::<String>("quant_method")?.map(|name| name.to_lowercase());
        let scheme = match method.as_deref() {
            Some("fp8") => fp8(settings),
            Some("compressed-tensors") => compressed_tensors(settings),
            Some("awq") => awq(settings),
            Some("gptq") => gptq(settings),
            Some("mxfp4") => Ok(Self::Mxfp4),
            Some(other) => return unsupported(KEY, other),
            None if settings.has("load_in_8bit") || settings.has("load_in_4bit") => {
                return unsupported(KEY, "bitsandbytes");
            }
            None => return unsupported(KEY, "an unnamed method"),
        };
        scheme.map(Some)
    }
}

fn fp8(settings: &Json) -> Result<Scheme> {
    choice(settings, "fmt", &["e4m3"])?;
    choice(settings, "activation_scheme", &["dynamic", "static"])?;
    Ok(Scheme::Fp8 { blocks: has_blocks(settings, "weight_block_size")? })
}

fn awq(settings: &Json) -> Result<Scheme> {
    for key in FORMAT_KEYS {
        choice(settings, key, &["gemm"])?;
    }
    if settings.value("backend").is_some_and(|backend| backend == "llm-awq") {
        return Err(settings.fault("backend", "is llm-awq; only AutoAWQ's packing is supported"));
    }
    let (bits, group) = (bits(settings, "bits", &[4])?, group(settings)?);
    let (symmetric, reordered) = (false, false);
    Ok(Scheme::Integers(Integers { packing: Packing::Awq, bits, group, symmetric, reordered }))
}

fn gptq(settings: &Json) -> Result<Scheme> {
    let mut format = None;
    for key in &FORMAT_KEYS[..2] {
        format = format.or(choice(settings, key, &["gptq", "gptq_v2"])?);
    }
    choice(settings, "pack_dtype", &["int32"])?;
    refuse_if_set(settings, "is_marlin_format", "Marlin's packing")?;
    refuse_if_set(settings, "lm_head", "a quantised head")?;
    refuse_if_set(settings, "adapter", "an adapter")?;
    // A rule that starts like this only leaves modules unquantised, which their tensors show.
    if let Some(rules) = settings.child("dynamic")?
        && let Some(rule) = rules.keys().find(|rule| !rule.starts_with("-:"))
    {
        return Err(rules.fault(rule, "gives some modules their own scheme, which is unsupported"));
    }
    Ok(Scheme::Integers(Integers {
        packing: Packing::Gptq { lowered: format != Some("gptq_v2") },
        bits: bits(settings, "bits", &[4, 8])?,
        group: group(settings)?,
        symmetric: settings.get("sym")?.unwrap_or(true),
        reordered: settings.get("desc_act")? == Some(true)
            && settings.get("static_groups")? != Some(true),
    }))
}

fn compressed_tensors(settings: &Json) -> Result<Scheme> {
    refuse_if_set(settings, "transform_config", "rotating the activations")?;
    if let Some(sparsity) = settings.child("sparsity_config")? {
        choice(&sparsity, "format", &["dense"])?;
    }
    let formats = ["float-quantized", "naive-quantized", "pack-quantized"];
    choice(settings, "format", &formats)?;
    let missing = || settings.missing("config_groups");
    let (groups, mut scheme) = (settings.child("config_groups")?.ok_or_else(missing)?, None);
    for name in groups.keys() {
        let group = groups.child(name)?.ok_or_else(missing)?;
        choice(&group, "format", &formats)?;
        let own = config_group(&group)?;
        if scheme.replace(own).is_some_and(|other| other != own) {
            return Err(groups.fault(name, "has a second scheme; only one is supported"));
        }
    }
    scheme.ok_or_else(missing)
}

fn config_group(settings: &Json) -> Result<Scheme> {
    let weights = &settings.required_child("weights")?;
    let symmetric = weights.get("symmetric")?.unwrap_or(true);
    if choice(weights, "type", &["int", "float"])? != Some("float") {
        refuse_if_set(settings, "input_activations", "quantising the input of integer weights")?;
        let grouped = choice(weights, "strategy", &["group", "channel"])? != Some("channel");
        let group = if grouped { group(weights)? } else { None };
        let bits = bits(weights, "num_bits", &[4, 8])?;
        let by_group = [json!(true), json!("group"), json!("dynamic")];
        let reordered = weights.value("actorder").is_some_and(|order| by_group.contains(order));
        let packing = Packing::Rows;
        return Ok(Scheme::Integers(Integers { packing, bits, group, symmetric, reordered }));
    }
    bits(weights, "num_bits", &[8])?;
    choice(weights, "strategy", &["tensor", "channel", "block"])?;
    if !symmetric {
        return Err(weights.fault("symmetric", "is false; FP8 with zero points is unsupported"));
    }
    Ok(Scheme::Fp8 { blocks: has_blocks(weights, "block_structure")? })
}

/// The one of `supported` that the field names, in any case.
fn choice(settings: &Json, key: &str, supported: &[&'static str]) -> Result<Option<&'static str>> {
    let Some(name) = settings.get::<String>(key)? else { return Ok(None) };
    let found = supported.iter().find(|other| other.eq_ignore_ascii_case(&name));
    let problem = || format!("is {name}; only {} is supported", supported.join(" or "));
    found.map(|&found| Some(found)).ok_or_else(|| settings.fault(key, problem()))
}

fn refuse_if_set(settings: &Json, key: &str, feature: &str) -> Result<()> {
    match settings.value(key) {
        None | Some(Value::Bool(false)) => Ok(()),
        Some(Value::Object(fields)) if fields.is_empty() => Ok(()),
        Some(_) => Err(settings.fault(key, format!("is set, but {feature} is unsupported"))),
    }
}

fn bits(settings: &Json, key: &str, supported: &[usize]) -> Result<usize> {
    let wanted = Vec::from_iter(supported.iter().map(usize::to_string)).join(" or ");
    let is_supported = |bits| supported.iter().any(|&other| other as f64 == bits);
    let bits = settings.number(key, wanted, is_supported)?;
    bits.map(|bits| bits as usize).ok_or_else(|| settings.missing(key))
}

fn group(settings: &Json) -> Result<Option<usize>> {
    let wanted = format!("-1 or a multiple of {GROUP_UNIT}");
    let whole = |size: f64| (1.0..1e9).contains(&size) && size % GROUP_UNIT as f64 == 0.0;
    let size = settings.number("group_size", wanted, |size| size == -1.0 || whole(size))?;
    let size = size.ok_or_else(|| settings.missing("group_size"))?;
    Ok((size > 0.0).then_some(size as usize))
}

fn has_blocks(settings: &Json, key: &str) -> Result<bool> {
    settings.only(key, json!([FP8_BLOCK, FP8_BLOCK])).map(|()| settings.has(key))
}
