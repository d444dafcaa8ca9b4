//! GGUF files that tests take apart, alter and write again.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use super::TokenList;
use super::header::Header;
use super::metadata::Metadata;
use crate::Result;
use crate::checkpoint::{Checkpoint, scratch};
use crate::ops::Element;
use crate::testing::fixture;

#[derive(Clone)]
pub struct Draft {
    pub version: u32,
    pub alignment: usize,
    /// Each value's type and bytes.
    pub keys: BTreeMap<String, Vec<u8>>,
    pub tensors: BTreeMap<String, DraftTensor>,
}

#[derive(Clone)]
pub struct DraftTensor {
    pub kind: u32,
    pub shape: Vec<usize>,
    pub data: Vec<u8>,
}

impl DraftTensor {
    pub fn of(element: Element, shape: &[usize], values: &[f32]) -> Self {
        let mut data = vec![0; element.bytes(values.len())];
        element.encode(values, &mut data);
        Self { kind: kind_of(element), shape: shape.into(), data }
    }
}

fn kind_of(element: Element) -> u32 {
    match element {
        Element::F32 => 0,
        Element::F16 => 1,
        Element::Bf16 => 30,
        Element::Fp8 => unreachable!("GGUF has no fp8"),
        Element::Quant(quant) => quant.format().id.expect("GGUF has this format"),
    }
}

/// A file that lasts as long as this does.
pub struct Saved {
    pub path: PathBuf,
    _folder: TempDir,
}

impl Saved {
    pub fn of(bytes: &[u8]) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("model.gguf");
        fs::write(&path, bytes).unwrap();
        Self { path, _folder: folder }
    }

    pub fn open(&self) -> Result<Checkpoint<'static>> {
        scratch::open(&self.path)
    }
}

impl Draft {
    pub fn of(name: &str) -> Self {
        let path = fixture(name).with_extension("gguf");
        let (Header { metadata, tensors }, bytes) =
            (header(&path).unwrap(), fs::read(&path).unwrap());
        let keys = metadata.fields.keys().map(|key| (key.into(), encode(&value(&metadata, key))));
        let tensors = tensors.into_iter().map(|(name, stored)| {
            let (element, shape) = (stored.element.unwrap(), stored.shape);
            let data = &bytes[stored.offset as usize..][..element.bytes(shape.iter().product())];
            (name, DraftTensor { kind: kind_of(element), shape, data: data.into() })
        });
        Self { version: 3, alignment: 32, keys: keys.collect(), tensors: tensors.collect() }
    }

    /// Sets keys to the values of a JSON object. Null removes one.
    pub fn set(mut self, fields: Value) -> Self {
        for (key, value) in fields.as_object().unwrap() {
            self.keys.remove(key);
            self.keys.extend((!value.is_null()).then(|| (key.clone(), encode(value))));
        }
        self
    }

    pub fn set_raw(mut self, key: &str, kind: u32, bytes: &[u8]) -> Self {
        self.keys.insert(key.into(), [&kind.to_le_bytes(), bytes].concat());
        self
    }

    pub fn with_tensor(mut self, name: &str, tensor: DraftTensor) -> Self {
        self.tensors.insert(name.into(), tensor);
        self
    }

    /// Changes one of the lists under `tokenizer.ggml`.
    pub fn edit_list(self, key: &str, change: impl FnOnce(&mut Vec<Value>)) -> Self {
        let key = format!("tokenizer.ggml.{key}");
        let mut list = value(&header(&self.save().path).unwrap().metadata, &key);
        change(list.as_array_mut().unwrap());
        self.set(serde_json::json!({key: list}))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = [*b"GGUF", self.version.to_le_bytes()].concat();
        bytes.extend([self.tensors.len(), self.keys.len()].into_iter().flat_map(wide));
        for (key, value) in &self.keys {
            bytes.extend([&text(key), &value[..]].concat());
        }
        let mut data = Vec::new();
        for (name, tensor) in &self.tensors {
            data.resize(data.len().next_multiple_of(self.alignment), 0);
            bytes.extend(text(name).into_iter().chain((tensor.shape.len() as u32).to_le_bytes()));
            bytes.extend(tensor.shape.iter().rev().copied().flat_map(wide));
            bytes.extend(tensor.kind.to_le_bytes().into_iter().chain(wide(data.len())));
            data.extend(&tensor.data);
        }
        if !data.is_empty() {
            bytes.resize(bytes.len().next_multiple_of(self.alignment), 0);
        }
        [bytes, data].concat()
    }

    pub fn save(&self) -> Saved {
        Saved::of(&self.bytes())
    }

    /// Three parts as llama.cpp writes them, the first with no tensors.
    pub fn split(&self) -> [Self; 3] {
        [0, 1, 2].map(|index: u16| {
            let mut part = self.clone();
            let names = self.tensors.keys().enumerate();
            for (_, name) in names.filter(|(place, _)| 1 + place % 2 != usize::from(index)) {
                part.tensors.remove(name);
            }
            part.keys.retain(|_, _| index == 0);
            part.set_raw("split.no", 2, &index.to_le_bytes())
                .set_raw("split.count", 2, &3u16.to_le_bytes())
                .set_raw("split.tensors.count", 5, &(self.tensors.len() as i32).to_le_bytes())
        })
    }
}

pub fn write_parts(parts: &[Draft; 3], folder: &Path, stem: &str) -> [PathBuf; 3] {
    [0, 1, 2].map(|index| {
        let path = folder.join(format!("{stem}-0000{}-of-00003.gguf", index + 1));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, parts[index].bytes()).unwrap();
        path
    })
}

/// For a file that has a vocabulary and no model.
pub fn with_token_list<T>(path: &Path, then: impl FnOnce(&TokenList) -> Result<T>) -> Result<T> {
    then(&TokenList::read(&header(path)?.metadata)?)
}

fn value(metadata: &Metadata, key: &str) -> Value {
    if let Ok(Some(texts)) = metadata.texts(key) {
        texts.iter().collect()
    } else if let Ok(Some(numbers)) = metadata.numbers(key) {
        numbers.into()
    } else {
        metadata.fields.value(key).unwrap().clone()
    }
}

fn encode(value: &Value) -> Vec<u8> {
    let (kind, bytes): (u32, Vec<u8>) = match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(string) => (8, text(string)),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(encode).collect();
            let kind = items.first().map_or(&[8, 0, 0, 0][..], |first| &first[..4]);
            let mut bytes = [kind, &wide(items.len())].concat();
            items.iter().for_each(|item| bytes.extend(&item[4..]));
            (9, bytes)
        }
        _ => match value.as_i64() {
            Some(whole) => (11, whole.to_le_bytes().into()),
            None => (12, value.as_f64().unwrap().to_le_bytes().into()),
        },
    };
    [&kind.to_le_bytes()[..], &bytes].concat()
}

fn text(text: &str) -> Vec<u8> {
    [&wide(text.len()), text.as_bytes()].concat()
}

fn wide(number: usize) -> [u8; 8] {
    (number as u64).to_le_bytes()
}

fn header(path: &Path) -> Result<Header> {
    Header::read(crate::checkpoint::weights_file::WeightsFile::open(path)?)
}
