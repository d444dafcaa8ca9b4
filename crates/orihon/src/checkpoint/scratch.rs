//! Copies of the fixtures that tests may alter.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

pub use super::gguf::writer::{Draft, DraftTensor, with_token_list, write_parts};
use super::{CONFIG, Checkpoint, WEIGHTS};
use crate::Result;
use crate::testing::fixture;

/// Each tensor's type, shape and bytes.
pub type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub struct Scratch(TempDir);

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            copy_folder(&from, &to)
        } else {
            fs::write(to, fs::read(from).unwrap()).unwrap()
        }
    }
}

impl Scratch {
    pub fn of(name: &str) -> Self {
        let scratch = Self(TempDir::new().unwrap());
        copy_folder(&fixture(name), scratch.0.path());
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn open(&self) -> Result<Checkpoint<'static>> {
        open(self.0.path())
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn remove(&self, name: &str) -> &Self {
        fs::remove_file(self.path(name)).unwrap();
        self
    }

    pub fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) -> &Self {
        let mut json = serde_json::from_slice(&self.read(name)).unwrap();
        change(&mut json);
        self.write(name, json.to_string())
    }

    /// Sets top-level fields of a JSON file. The value "absent" removes one.
    pub fn set(&self, name: &str, fields: Value) -> &Self {
        self.edit(name, |json| {
            let json = json.as_object_mut().unwrap();
            json.extend(fields.as_object().unwrap().clone());
            json.retain(|_, value| *value != json!("absent"));
        })
    }

    pub fn configure(&self, fields: Value) -> &Self {
        self.set(CONFIG, fields)
    }

    pub fn edit_tensors(&self, change: impl FnOnce(&mut Tensors)) -> &Self {
        let bytes = self.read(WEIGHTS);
        let stored = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let mut tensors: Tensors = stored
            .map(|(name, t)| (name, (t.dtype(), t.shape().into(), t.data().into())))
            .collect();
        change(&mut tensors);
        let views = tensors.iter().map(|(name, (dtype, shape, data))| {
            (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
        });
        self.write(WEIGHTS, safetensors::serialize(views, None).unwrap())
    }
}

pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint<'static>> {
    Checkpoint::open(path.as_ref().to_str().unwrap(), &|_| {})
}

/// The cases that fixtures/make_references.py wrote.
pub fn references<T: DeserializeOwned>(name: &str) -> Vec<T> {
    let path = fixture("references").join(name).with_extension("json");
    let cases: Vec<T> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    assert!(!cases.is_empty());
    cases
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("accepted, but expected {words:?}") };
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}; not {words:?}");
}
