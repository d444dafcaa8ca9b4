//! sentence-transformers' files, which say how a model's hidden states become one vector.

use serde::Deserialize;
use serde_json::json;

use super::folder::is_inside;
use super::{Folder, Json, TOKENIZER_CONFIG, WEIGHTS, safetensors};
use crate::Result;
use crate::ops::{Pooling, Readout};

pub const MODULES: &str = "modules.json";
pub const SETTINGS: [&str; 2] = ["sentence_bert_config.json", "config_sentence_transformers.json"];
const MAX_WIDTH: usize = 1 << 16;
const MAX_MODULES: usize = 16;

/// Each by its name now, and by its older flag.
const POOLINGS: [(&str, &str, Pooling); 4] = [
    ("cls", "pooling_mode_cls_token", Pooling::First),
    ("lasttoken", "pooling_mode_lasttoken", Pooling::Last),
    ("max", "pooling_mode_max_tokens", Pooling::Highest),
    ("mean", "pooling_mode_mean_tokens", Pooling::Mean),
];

#[derive(Debug, Clone, Default)]
pub struct Sentences {
    /// With the place that says so.
    pub pooling: Option<(Pooling, String)>,
    /// The width that the first of `readout` takes, and the place that says so.
    pub width: Option<(usize, String)>,
    pub readout: Vec<Readout>,
    /// What a cross-encoder's logit goes through, if a file says.
    pub scoring: Option<Vec<Readout>>,
    /// The most tokens of a text.
    pub longest: Option<usize>,
    pub lowercase: bool,
    /// What is put before each text.
    pub prompt: String,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

pub fn read(folder: &Folder) -> Result<Sentences> {
    let mut sentences = Sentences::default();
    let Some(listing) = folder.document(MODULES)? else { return Ok(sentences) };
    let modules: Vec<Module> = serde_json::from_str(&listing.text).map_err(|e| listing.fault(e))?;
    if modules.len() > MAX_MODULES {
        return Err(listing.fault(format!("has more than {MAX_MODULES} modules")));
    }
    sentences.read_settings(folder)?;
    for (index, Module { path, class }) in modules.iter().enumerate() {
        let file = |name: &str| match is_inside(path) {
            true => Ok(format!("{path}/{name}")),
            false => Err(listing.fault(format!("names {path:?}, which is no folder of the model"))),
        };
        let config = || {
            let name = file("config.json")?;
            folder.json(&name)?.ok_or_else(|| folder.lacks(&name))
        };
        let name = class.strip_prefix("sentence_transformers.").and_then(|c| c.rsplit('.').next());
        match (name, index) {
            (Some("Transformer"), 0) if path.is_empty() => {}
            (Some("Pooling"), 1) => sentences.read_pooling(&config()?)?,
            (Some("Dense"), 2..) => sentences.read_dense(&config()?, folder, &file(WEIGHTS)?)?,
            (Some("Normalize"), 2..) => sentences.readout.push(Readout::Normalise),
            _ => {
                return Err(listing.fault(format!(
                    "has {class} in place {index}; only a Transformer in the folder itself, a \
                     Pooling, and then any Dense and Normalize are supported"
                )));
            }
        }
    }
    Ok(sentences)
}

/// What the class of torch's under `key` does.
pub fn activation(config: &Json, key: &str) -> Result<Option<Vec<Readout>>> {
    let Some(class) = config.get::<String>(key)? else { return Ok(None) };
    match class.rsplit('.').next() {
        Some("Identity") => Ok(Some(Vec::new())),
        Some("Tanh") => Ok(Some(vec![Readout::Tanh])),
        Some("Sigmoid") => Ok(Some(vec![Readout::Sigmoid])),
        _ => {
            Err(config
                .fault(key, format!("is {class}; only Identity, Tanh and Sigmoid are supported")))
        }
    }
}

impl Sentences {
    fn read_settings(&mut self, folder: &Folder) -> Result<()> {
        let [transformer, whole] = SETTINGS.map(|name| folder.json(name));
        if let Some(settings) = transformer? {
            self.longest = settings.size("max_seq_length", usize::MAX)?;
            self.lowercase = settings.flag("do_lower_case")?;
        }
        if let Some(tokenizer) = folder.json(TOKENIZER_CONFIG)?.filter(|_| self.longest.is_none()) {
            // A huge one means that there is none, and saturates.
            self.longest = tokenizer.positive("model_max_length")?.map(|most| most.ceil() as usize);
        }
        let Some(settings) = whole? else { return Ok(()) };
        self.scoring = activation(&settings, "activation_fn")?;
        if let Some(name) = settings.get::<String>("default_prompt_name")? {
            let prompts = settings.required_child("prompts")?;
            self.prompt = prompts.required(&name)?;
        }
        Ok(())
    }

    fn read_pooling(&mut self, config: &Json) -> Result<()> {
        if !self.prompt.is_empty() {
            config.only("include_prompt", json!(true))?;
        }
        let is_set = |key: &&str| {
            key.starts_with("pooling_mode_") && config.value(key) == Some(&json!(true))
        };
        let (key, name) = match (
            config.get::<String>("pooling_mode")?,
            &Vec::from_iter(config.keys().filter(is_set))[..],
        ) {
            (Some(name), _) => ("pooling_mode", name),
            (None, [flag]) => (*flag, flag.to_string()),
            (None, _) => return Err(config.fault("pooling_mode", "must be exactly one")),
        };
        let known = POOLINGS.iter().find(|(now, flag, _)| [now, flag].contains(&&&*name));
        let unknown =
            || config.fault(key, "is not supported: only cls, lasttoken, max and mean are");
        self.pooling = Some((known.ok_or_else(unknown)?.2, config.place(key)));
        Ok(())
    }

    fn read_dense(&mut self, config: &Json, folder: &Folder, file: &str) -> Result<()> {
        config.only("use_residual", json!(false))?;
        let inputs = config.required_size("in_features", MAX_WIDTH)?;
        let outputs = config.required_size("out_features", MAX_WIDTH)?;
        let first = self.width.get_or_insert_with(|| (inputs, config.place("in_features"))).0;
        if Readout::width(&self.readout, first) != inputs {
            return Err(config.fault("in_features", "is not what the module before it gives"));
        }
        let mut weights =
            safetensors::read_file(folder.weights_file(file)?.ok_or_else(|| folder.lacks(file))?)?;
        let weight = weights.matrix("linear.weight", outputs, inputs)?.to_f32()?;
        let has_bias = config.get("bias")?.unwrap_or(true);
        let bias =
            if has_bias { weights.vector("linear.bias", outputs)? } else { vec![0.0; outputs] };
        weights.finish(|_| false)?;
        self.readout.push(Readout::Dense { weight, bias });
        self.readout
            .extend(activation(config, "activation_function")?.unwrap_or(vec![Readout::Tanh]));
        Ok(())
    }
}
