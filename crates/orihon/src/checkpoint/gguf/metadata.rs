//! The keys and values at the start of a file.

use std::collections::BTreeMap;
use std::io::Read;

use serde_json::{Map, Value};

use super::cursor::{Cursor, Parsed};
use crate::Result;
use crate::checkpoint::{Json, MAX_VOCABULARY};

const STRING: u32 = 8;
const ARRAY: u32 = 9;
const MAX_NESTING: usize = 8;

pub struct Metadata {
    /// A list appears here only as a description, so that it is refused where one value is wanted.
    pub fields: Json,
    lists: BTreeMap<String, List>,
}

/// Kept about as compact as in the file: a vocabulary has hundreds of thousands of items.
enum List {
    Numbers(Scalar, Vec<u8>),
    Texts(Texts),
    /// No key that we read has lists in a list.
    Nested,
}

#[derive(Default)]
pub struct Texts {
    joined: String,
    ends: Vec<u32>,
}

impl Texts {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.ends.len()).map(|index| {
            let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
            &self.joined[start as usize..self.ends[index] as usize]
        })
    }
}

/// A type of fixed width.
#[derive(Clone, Copy)]
struct Scalar {
    width: usize,
    read: fn(&[u8]) -> Value,
}

impl Scalar {
    fn of(kind: u32) -> Parsed<Self> {
        macro_rules! scalar {
            ($type:ty, $convert:expr) => {
                Self {
                    width: size_of::<$type>(),
                    read: |bytes| $convert(<$type>::from_le_bytes(bytes.try_into().unwrap())),
                }
            };
        }
        Ok(match kind {
            0 => scalar!(u8, Value::from),
            1 => scalar!(i8, Value::from),
            2 => scalar!(u16, Value::from),
            3 => scalar!(i16, Value::from),
            4 => scalar!(u32, Value::from),
            5 => scalar!(i32, Value::from),
            6 => scalar!(f32, |number| float(f64::from(number))),
            7 => scalar!(u8, |byte| Value::from(byte != 0)),
            10 => scalar!(u64, Value::from),
            11 => scalar!(i64, Value::from),
            12 => scalar!(f64, float),
            _ => return Err(format!("has the unknown value type {kind}")),
        })
    }
}

/// JSON would turn NaN into null, which counts as absent.
fn float(number: f64) -> Value {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}

impl Metadata {
    pub fn read(cursor: &mut Cursor<impl Read>, count: usize, origin: String) -> Parsed<Self> {
        let (mut fields, mut lists) = (Map::new(), BTreeMap::new());
        for index in 0..count {
            let key = cursor.name().map_err(|problem| format!("key {index} {problem}"))?;
            let (value, list) = read_value(cursor).map_err(|problem| format!("{key} {problem}"))?;
            if fields.insert(key.clone(), value).is_some() {
                return Err(format!("{key} appears twice"));
            }
            lists.extend(list.map(|list| (key, list)));
        }
        Ok(Self { fields: Json::new(origin, fields), lists })
    }

    pub fn texts(&self, key: &str) -> Result<Option<&Texts>> {
        match self.lists.get(key) {
            Some(List::Texts(texts)) => Ok(Some(texts)),
            _ if self.fields.has(key) => Err(self.fields.fault(key, "must be a list of strings")),
            _ => Ok(None),
        }
    }

    pub fn numbers(&self, key: &str) -> Result<Option<Vec<f64>>> {
        let numbers = match self.lists.get(key) {
            Some(List::Numbers(scalar, bytes)) => {
                let number = |item: Value| item.as_f64().or(item.as_bool().map(f64::from));
                bytes.chunks(scalar.width).map(scalar.read).map(number).collect()
            }
            _ if self.fields.has(key) => None,
            _ => return Ok(None),
        };
        numbers.map(Some).ok_or_else(|| self.fields.fault(key, "must be a list of finite numbers"))
    }

    /// `None` unless the key holds a list.
    pub fn for_each_layer(&self, key: &str, layers: usize) -> Result<Option<Vec<f64>>> {
        if !self.lists.contains_key(key) {
            return Ok(None);
        }
        let values = self.numbers(key)?.unwrap_or_default();
        if values.len() != layers || layers == 0 {
            let problem = format!("has {} entries for {layers} layers", values.len());
            return Err(self.fields.fault(key, problem));
        }
        Ok(Some(values))
    }

    /// A value that may be written once, or once for each layer if all are the same.
    pub fn uniform(&self, key: &str, layers: usize) -> Result<Option<Value>> {
        let Some(values) = self.for_each_layer(key, layers)? else {
            return Ok(self.fields.value(key).cloned());
        };
        if values.iter().any(|&value| value != values[0]) {
            return Err(self.fields.fault(key, "differs between layers, which is not supported"));
        }
        Ok(values.first().map(|&value| value.into()))
    }
}

fn read_value(cursor: &mut Cursor<impl Read>) -> Parsed<(Value, Option<List>)> {
    let mut buffer = Vec::new();
    Ok(match cursor.u32()? {
        STRING => (cursor.text(&mut buffer)?.into(), None),
        ARRAY => (vec!["..."].into(), Some(read_list(cursor, 1)?)),
        kind => {
            let scalar = Scalar::of(kind)?;
            cursor.bytes(scalar.width as u64, &mut buffer)?;
            ((scalar.read)(&buffer), None)
        }
    })
}

fn read_list(cursor: &mut Cursor<impl Read>, depth: usize) -> Parsed<List> {
    let (kind, count, mut buffer) = (cursor.u32()?, cursor.count(MAX_VOCABULARY)?, Vec::new());
    match kind {
        STRING => {
            let mut texts = Texts::default();
            for index in 0..count {
                let text = cursor.text(&mut buffer).map_err(|e| format!("item {index} {e}"))?;
                texts.joined.push_str(text);
                texts.ends.push(texts.joined.len() as u32);
            }
            Ok(List::Texts(texts))
        }
        ARRAY if depth == MAX_NESTING => Err(format!("nests lists over {MAX_NESTING} deep")),
        ARRAY => {
            (0..count).try_for_each(|_| read_list(cursor, depth + 1).map(drop))?;
            Ok(List::Nested)
        }
        _ => {
            let scalar = Scalar::of(kind)?;
            cursor.bytes((count * scalar.width) as u64, &mut buffer)?;
            Ok(List::Numbers(scalar, buffer))
        }
    }
}
