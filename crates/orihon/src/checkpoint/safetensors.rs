//! Reads the headers of safetensors files: one file, or the shards that an index names.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::document::{LFS_POINTER, LFS_REMEDY, file_fault};
use super::folder::is_inside;
use super::weights::{Arrangement, Dialect, Stored};
use super::weights_file::WeightsFile;
use super::{CONFIG, Folder, Json, WEIGHTS, WEIGHTS_INDEX, Weights};
use crate::Result;
use crate::ops::Element;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;
const WEIGHT_MAP: &str = "weight_map";
const DIALECT: Dialect = Dialect { config: CONFIG, stored_name: |name| Some(name.into()) };

pub fn read(folder: &Folder) -> Result<Weights> {
    // The single file comes first, as in transformers: an index beside it is a leftover.
    if let Some(file) = folder.weights_file(WEIGHTS)? {
        return read_file(file);
    }
    let index = folder.json(WEIGHTS_INDEX)?.ok_or_else(|| folder.lacks(WEIGHTS))?;
    let shard_of = weight_map(&index)?;
    let mut tensors = BTreeMap::new();
    for shard in BTreeSet::from_iter(shard_of.values()) {
        let missing = || index.fault(WEIGHT_MAP, format!("names {shard}, which is missing"));
        let mut found = read_header(folder.weights_file(shard)?.ok_or_else(missing)?)?;
        found.retain(|name, _| shard_of.get(name).is_none_or(|listed| listed == shard));
        tensors.append(&mut found);
    }
    if let Some((name, shard)) = shard_of.iter().find(|(name, _)| !tensors.contains_key(*name)) {
        return Err(index.fault(WEIGHT_MAP, format!("puts {name} in {shard}, which lacks it")));
    }
    Ok(Weights::stored(folder.path().join(WEIGHTS_INDEX), tensors, DIALECT))
}

pub fn read_file(file: WeightsFile) -> Result<Weights> {
    Ok(Weights::stored(file.path.clone(), read_header(file)?, DIALECT))
}

/// Whether all the weights' files are in a local folder.
pub fn all_present(folder: &Folder) -> bool {
    let shards = || weight_map(&folder.json(WEIGHTS_INDEX).ok()??).ok();
    folder.holds(WEIGHTS)
        || shards().is_some_and(|shards| shards.values().all(|name| folder.holds(name)))
}

fn weight_map(index: &Json) -> Result<BTreeMap<String, String>> {
    let map: BTreeMap<String, String> = index.required(WEIGHT_MAP)?;
    if let Some(name) = map.values().find(|&name| !is_inside(name)) {
        return Err(index.fault(WEIGHT_MAP, format!("names {name}, which is outside the folder")));
    }
    Ok(map)
}

fn read_header(file: WeightsFile) -> Result<BTreeMap<String, Stored>> {
    let (data_start, header) =
        parse_header(&file).map_err(|error| file_fault(&file.path, error))?;
    let file = Arc::new(file);
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let element = match info.dtype {
            Dtype::F32 => Ok(Element::F32),
            Dtype::F16 => Ok(Element::F16),
            Dtype::BF16 => Ok(Element::Bf16),
            other => Err(format!("{other}; here only F32, F16 and BF16 are supported")),
        };
        let (shape, offset) = (info.shape.clone(), data_start + info.data_offsets.0 as u64);
        let (file, dtype) = (file.clone(), Some(info.dtype));
        (name, Stored { element, dtype, shape, file, offset, arrangement: Arrangement::Plain })
    });
    Ok(tensors.collect())
}

/// Where the data starts, and a header whose tensors fill the rest of the file exactly.
fn parse_header(file: &WeightsFile) -> io::Result<(u64, Metadata)> {
    let size = file.size;
    let wrong_size = |needed: u64| {
        let problem = if needed > size { "is cut short" } else { "is too long" };
        io::Error::other(format!("{problem}: it has {size} bytes, not {needed}; download it again"))
    };
    let mut start = Vec::new();
    file.reader().take(LFS_POINTER.len() as u64).read_to_end(&mut start)?;
    if start == LFS_POINTER {
        return Err(io::Error::other(LFS_REMEDY));
    }
    let length = u64::from_le_bytes(*start.first_chunk().ok_or_else(|| wrong_size(LENGTH_BYTES))?);
    if length > MAX_HEADER_BYTES {
        return Err(io::Error::other("is not a safetensors file: its header length is impossible"));
    }
    let data_start = LENGTH_BYTES + length;
    if data_start > size {
        return Err(wrong_size(data_start));
    }
    let mut bytes = vec![0; data_start as usize];
    file.reader().read_exact(&mut bytes)?;
    let json = &bytes[LENGTH_BYTES as usize..];
    // Parsing also checks each tensor's extent against its shape and its neighbours.
    let header: Metadata = serde_json::Deserializer::from_slice(json)
        .deserialize_map(DistinctKeys)
        .and_then(|()| serde_json::from_slice(json))
        .map_err(|error| io::Error::other(format!("has an invalid header: {error}")))?;
    match data_start.saturating_add(header.data_len() as u64) {
        needed if needed == size => Ok((data_start, header)),
        needed => Err(wrong_size(needed)),
    }
}

/// The format forbids a name to appear twice, but its crate silently takes the last.
struct DistinctKeys;

impl<'de> Visitor<'de> for DistinctKeys {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut seen = BTreeSet::<String>::new();
        while let Some((key, IgnoredAny)) = map.next_entry()? {
            if let Some(key) = seen.replace(key) {
                return Err(de::Error::custom(format!("{key} appears twice")));
            }
        }
        Ok(())
    }
}
