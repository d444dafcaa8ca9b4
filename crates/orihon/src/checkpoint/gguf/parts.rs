//! A model that is split over files named `NAME-00001-of-00003.gguf`.

use std::collections::BTreeMap;

use super::header::Header;
use super::metadata::Metadata;
use crate::Result;
use crate::checkpoint::document::file_fault;
use crate::checkpoint::weights::Stored;
use crate::checkpoint::{Folder, Json};

const COUNT: &str = "split.count";
const INDEX: &str = "split.no";
const TENSORS: &str = "split.tensors.count";

/// For the name of a part: the name that all share, and how many there are.
pub fn split_name(name: &str) -> Option<(&str, usize)> {
    let number = |digits: &str| {
        let is_plain = digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse().ok().filter(|&number: &usize| is_plain && number > 0)
    };
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    number(index).and(number(count)).map(|count| (stem, count))
}

/// The files of the model that `name` belongs to. The first holds the metadata.
pub fn names(name: &str) -> impl ExactSizeIterator<Item = String> {
    let split = split_name(name);
    (0..split.map_or(1, |(_, count)| count)).map(move |index| match split {
        Some((stem, count)) => format!("{stem}-{:05}-of-{count:05}.gguf", index + 1),
        None => name.into(),
    })
}

/// `accept` sees the metadata before a large file or any further part is downloaded.
pub fn read(
    folder: &Folder,
    name: &str,
    accept: impl Fn(&Metadata) -> Result<()>,
) -> Result<(Metadata, BTreeMap<String, Stored>)> {
    let count = names(name).len();
    let mut tensors = BTreeMap::new();
    let mut read_part = |index: usize, name: &str| {
        let missing = || file_fault(&folder.path().join(name), "is missing");
        let file = folder.weights_file(name)?.ok_or_else(missing)?;
        let (path, header) = (file.path.clone(), Header::read(file)?);
        check_place(&header.metadata.fields, index, count)?;
        for (name, tensor) in header.tensors {
            if tensors.insert(name.clone(), tensor).is_some() {
                return Err(file_fault(&path, format!("tensor {name} appears twice")));
            }
        }
        Ok(header.metadata)
    };
    let mut names = names(name);
    let first = names.next().unwrap_or_default();
    if let Some(Ok(header)) = folder.preview(&first).map(Header::read) {
        accept(&header.metadata)?;
    }
    let metadata = read_part(0, &first)?;
    accept(&metadata)?;
    (1..).zip(names).try_for_each(|(index, name)| read_part(index, &name).map(drop))?;
    match metadata.fields.get::<usize>(TENSORS)? {
        None if count > 1 => Err(metadata.fields.missing(TENSORS)),
        Some(stated) if stated != tensors.len() => {
            let problem = format!("is {stated}, but the files hold {}", tensors.len());
            Err(metadata.fields.fault(TENSORS, problem))
        }
        _ => Ok((metadata, tensors)),
    }
}

fn check_place(fields: &Json, index: usize, count: usize) -> Result<()> {
    // Merging the parts leaves a count of zero.
    let stated = fields.get::<usize>(COUNT)?.unwrap_or(1).max(1);
    if stated != count {
        let remedy = format!("parts must keep names such as NAME-00001-of-{stated:05}.gguf");
        let problem = format!("is {stated}, but the file's name implies {count}; {remedy}");
        return Err(fields.fault(COUNT, problem));
    }
    match fields.get::<usize>(INDEX)?.unwrap_or(0) {
        stated if stated == index => Ok(()),
        stated => Err(fields.fault(INDEX, format!("is {stated}, but the name implies {index}"))),
    }
}
