//! One file's header: its metadata, and tensors that lie inside the file and clear of each other.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use super::cursor::{Cursor, Parsed, cut_short};
use super::metadata::Metadata;
use crate::Result;
use crate::checkpoint::document::{LFS_POINTER, LFS_REMEDY, file_fault};
use crate::checkpoint::weights::{Arrangement, Stored};
use crate::checkpoint::weights_file::WeightsFile;
use crate::ops::Element;
use crate::ops::quant::Quant;

const MAGIC: [u8; 4] = *b"GGUF";
const ALIGNMENT: &str = "general.alignment";
const MAX_ENTRIES: usize = 1 << 16;
const MAX_DIMENSIONS: u32 = 4;

/// The types that we lack, so that they can be refused by name.
#[rustfmt::skip]
const OTHER_TYPES: [(u32, &str); 23] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"),
    (21, "IQ3_S"), (22, "IQ2_S"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
    (29, "IQ1_M"), (31, "Q4_0_4_4"), (32, "Q4_0_4_8"), (33, "Q4_0_8_8"), (34, "TQ1_0"),
    (35, "TQ2_0"), (40, "NVFP4"), (41, "Q1_0"), (42, "Q2_0"), (43, "F8_E4M3"),
];

pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<(String, Stored)>,
}

struct Entry {
    name: String,
    element: Result<Element, String>,
    shape: Vec<usize>,
    /// From the start of the data.
    offset: u64,
    /// Zero for a type that we lack.
    bytes: u64,
}

/// Ollama's blobs have no extension.
pub fn has_magic(path: &Path) -> bool {
    let mut start = [0; 4];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == MAGIC
}

impl Header {
    pub fn read(file: WeightsFile) -> Result<Self> {
        let file = Arc::new(file);
        let (path, size) = (&file.path, file.size);
        let fault = |problem: String| file_fault(path, problem);
        let mut cursor = Cursor::new(BufReader::with_capacity(1 << 16, file.reader()), size);
        let (metadata, mut entries) = parse(&mut cursor, path).map_err(fault)?;

        let is_valid = |n: f64| n.fract() == 0.0 && n < 2e9 && (n as u64).is_power_of_two();
        let alignment = metadata.fields.number(ALIGNMENT, "a power of two", is_valid)?;
        let alignment = alignment.map_or(32, |alignment| alignment as u64);
        let data_start = cursor.position().next_multiple_of(alignment);
        entries.sort_by_key(|entry| entry.offset);
        check_extents(&entries, alignment, data_start, size).map_err(fault)?;
        let tensors = entries.into_iter().map(|Entry { name, element, shape, offset, .. }| {
            let (file, offset) = (file.clone(), data_start + offset);
            (
                name,
                Stored {
                    element,
                    dtype: None,
                    shape,
                    file,
                    offset,
                    arrangement: Arrangement::Plain,
                },
            )
        });
        Ok(Self { metadata, tensors: tensors.collect() })
    }
}

fn parse(cursor: &mut Cursor<impl Read>, path: &Path) -> Parsed<(Metadata, Vec<Entry>)> {
    let field = |name: &'static str| move |problem| format!("{name} {problem}");
    match cursor.array().map_err(field("the magic number"))? {
        MAGIC => {}
        start if LFS_POINTER.starts_with(&start) => return Err(LFS_REMEDY.into()),
        _ => return Err("is not a GGUF file: its magic number is wrong".into()),
    }
    match cursor.u32().map_err(field("the version"))? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 2 | 3) => {
            return Err("is big-endian; use the model's little-endian release".into());
        }
        version => return Err(format!("the version is {version}; only 2 and 3 are supported")),
    }
    let tensors = cursor.count(MAX_ENTRIES).map_err(field("the list of tensors"))?;
    let keys = cursor.count(MAX_ENTRIES).map_err(field("the list of keys"))?;
    let metadata = Metadata::read(cursor, keys, path.display().to_string())?;
    let entries = (0..tensors).map(|index| {
        let name = cursor.name().map_err(|e| format!("the name of tensor {index} {e}"))?;
        read_entry(cursor, &name).map_err(|problem| format!("tensor {name} {problem}"))
    });
    Ok((metadata, entries.collect::<Parsed<_>>()?))
}

fn read_entry(cursor: &mut Cursor<impl Read>, name: &str) -> Parsed<Entry> {
    let dimensions = cursor.u32()?;
    if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
        return Err(format!("has {dimensions} dimensions, not 1 to {MAX_DIMENSIONS}"));
    }
    let sizes = (0..dimensions).map(|_| cursor.count(u32::MAX as usize));
    let mut shape = sizes.collect::<Parsed<Vec<_>>>()?;
    let columns = shape[0];
    // The file starts with the dimension that varies fastest.
    shape.reverse();
    let values = shape.iter().try_fold(1usize, |values, &size| values.checked_mul(size));
    let values = values.filter(|values| (1..=usize::MAX / 8).contains(values));
    let values = values.ok_or_else(|| format!("has the impossible shape {shape:?}"))?;
    let (element, offset) = (element(cursor.u32()?), cursor.u64()?);
    if let Ok(element) = element
        && !columns.is_multiple_of(element.block_values())
    {
        let block = element.block_values();
        return Err(format!("has rows of {columns}, but {element} needs multiples of {block}"));
    }
    let bytes = element.as_ref().map_or(0, |element| element.bytes(values) as u64);
    Ok(Entry { name: name.into(), element, shape, offset, bytes })
}

fn element(id: u32) -> Result<Element, String> {
    let floats = [(0, Element::F32), (1, Element::F16), (30, Element::Bf16)];
    let quants = Quant::ALL.iter().filter_map(|&q| Some((q.format().id?, Element::Quant(q))));
    let mut known = floats.into_iter().chain(quants);
    known.clone().find(|known| known.0 == id).map(|known| known.1).ok_or_else(|| {
        let name = OTHER_TYPES.iter().find(|other| other.0 == id);
        let name = name.map_or_else(|| format!("number {id}"), |other| other.1.into());
        let known: Vec<_> =
            known.by_ref().map(|known| known.1.to_string().to_uppercase()).collect();
        format!("{name}; only {} are supported", known.join(", "))
    })
}

/// `entries` are in the order of their offsets.
fn check_extents(entries: &[Entry], alignment: u64, data_start: u64, size: u64) -> Parsed<()> {
    let (mut previous, mut previous_end) = ("", 0);
    for Entry { name, offset, bytes, .. } in entries {
        let start = data_start.saturating_add(*offset);
        let end = start.saturating_add(*bytes);
        let problem = if end > size {
            cut_short(end, size)
        } else if !offset.is_multiple_of(alignment) {
            format!("is at offset {offset}, but {ALIGNMENT} is {alignment}")
        } else if start < previous_end {
            format!("overlaps tensor {previous}")
        } else {
            (previous, previous_end) = (name, end);
            continue;
        };
        return Err(format!("tensor {name} {problem}"));
    }
    Ok(())
}
