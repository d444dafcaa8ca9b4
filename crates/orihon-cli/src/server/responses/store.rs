//! The latest responses, in memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::value::RawValue;

const MAX_BYTES: usize = 64 << 20;
const MAX_RESPONSES: usize = 4096;
pub const WHY_ABSENT: &str =
    "only the latest responses are stored, and only until the server stops";

pub type Item = Arc<RawValue>;

pub struct Stored {
    pub id: String,
    pub response: Item,
    /// The whole conversation before it, so that it outlives the responses that it followed.
    pub input: Vec<Item>,
    /// Each with its id.
    pub output: Vec<(String, Item)>,
}

#[derive(Default)]
pub struct Store(Mutex<Shelf>);

#[derive(Default)]
struct Shelf {
    /// Oldest first.
    responses: VecDeque<Arc<Stored>>,
    bytes: usize,
}

impl Stored {
    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.input.iter().chain(self.output.iter().map(|(_, item)| item))
    }

    fn bytes(&self) -> usize {
        self.items().map(|item| item.get().len() + size_of::<Item>()).sum::<usize>()
            + self.response.get().len()
    }
}

impl Store {
    pub fn insert(&self, stored: Stored) {
        let mut shelf = self.lock();
        shelf.bytes += stored.bytes();
        shelf.responses.push_back(stored.into());
        while shelf.bytes > MAX_BYTES || shelf.responses.len() > MAX_RESPONSES {
            shelf.take(0);
        }
    }

    pub fn get(&self, id: &str) -> Option<Arc<Stored>> {
        self.lock().responses.iter().rfind(|stored| stored.id == id).cloned()
    }

    pub fn item(&self, id: &str) -> Option<Item> {
        let shelf = self.lock();
        let mut items = shelf.responses.iter().flat_map(|stored| &stored.output);
        items.rfind(|(own, _)| own == id).map(|(_, item)| item.clone())
    }

    pub fn remove(&self, id: &str) -> Option<Arc<Stored>> {
        let mut shelf = self.lock();
        let index = shelf.responses.iter().position(|stored| stored.id == id)?;
        shelf.take(index)
    }

    fn lock(&self) -> MutexGuard<'_, Shelf> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shelf {
    fn take(&mut self, index: usize) -> Option<Arc<Stored>> {
        self.responses.remove(index).inspect(|stored| self.bytes -= stored.bytes())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::value::to_raw_value;

    use super::*;

    #[test]
    fn the_oldest_go_when_either_limit_is_passed() {
        for (bytes, kept) in [(MAX_BYTES / 4, 3), (1, MAX_RESPONSES)] {
            let (store, item) =
                (Store::default(), Item::from(to_raw_value(&"a".repeat(bytes)).unwrap()));
            for id in 0..=kept {
                let (response, output) =
                    (to_raw_value(&id).unwrap().into(), vec![(format!("item{id}"), item.clone())]);
                store.insert(Stored { id: id.to_string(), response, input: Vec::new(), output });
            }
            assert!(store.get("0").is_none() && store.item("item0").is_none());
            assert!(store.get("1").is_some() && store.item("item1").is_some());
        }
    }
}
