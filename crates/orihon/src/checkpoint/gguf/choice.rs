//! Which of a folder's GGUF files is meant.

use std::collections::BTreeSet;

use super::parts;
use crate::checkpoint::folder::is_inside;
use crate::{Error, Result};

/// macOS leaves a `._` file beside each one that it copies. The last four are llama.cpp's drafts.
const OTHER_FILES: [&str; 6] = ["._", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"];

/// The first file of each model among `names`.
pub fn models(names: &[String]) -> BTreeSet<String> {
    let is_model = |name: &&String| {
        let file = name.rsplit('/').next().unwrap_or(name).to_lowercase();
        let is_other = OTHER_FILES.iter().any(|start| file.starts_with(start))
            || file.ends_with("imatrix.gguf")
            || file.contains("mmproj");
        let is_also_whole = parts::split_name(name)
            .is_some_and(|(stem, _)| names.contains(&format!("{stem}.gguf")));
        is_inside(name) && file.ends_with(".gguf") && !is_other && !is_also_whole
    };
    names.iter().filter(is_model).filter_map(|name| parts::names(name).next()).collect()
}

/// The only model, or the only one that `wanted` names by its quantisation or its file.
pub fn choose(names: &[String], wanted: Option<&str>, place: &str) -> Result<String> {
    let all = models(names);
    let matching = |test: fn(&str, &str) -> bool| -> Vec<_> {
        all.iter().filter(|name| wanted.is_none_or(|wanted| test(name, wanted))).collect()
    };
    let (by_file, by_label) = (matching(is_file_name), matching(has_label));
    let matches = if by_file.is_empty() { by_label } else { by_file };
    let (problem, choices) = match (&matches[..], wanted) {
        ([only], _) => return Ok(only.to_string()),
        _ if all.is_empty() => return Err(Error::checkpoint(format!("{place} has no GGUF model"))),
        ([], Some(wanted)) => (format!("has no {wanted}"), all.iter().collect()),
        _ => ("holds several models".into(), matches),
    };
    let lines = choices.iter().map(|name| format!("\n  {place}:{}", label(name, &all)));
    Err(Error::checkpoint(format!("{place} {problem}; choose one:{}", String::from_iter(lines))))
}

/// What picks this model among `all`: its quantisation if that is enough, or else its file.
pub fn label<'n>(name: &'n str, all: &BTreeSet<String>) -> &'n str {
    let last_word = stem(name).rsplit(['-', '.', '/']).next().unwrap_or_default();
    let is_unique = all.iter().filter(|other| has_label(other, last_word)).count() == 1;
    if is_unique && !last_word.is_empty() { last_word } else { name }
}

fn stem(name: &str) -> &str {
    parts::split_name(name).map_or(&name[..name.len() - ".gguf".len()], |(stem, _)| stem)
}

fn is_file_name(name: &str, wanted: &str) -> bool {
    let file = name.rsplit('/').next().unwrap_or(name);
    [name, file, stem(file)].iter().any(|form| form.eq_ignore_ascii_case(wanted))
}

/// Whole words only: `Q4_K` is not `Q4_K_M`, and `F16` is not `BF16`.
fn has_label(name: &str, label: &str) -> bool {
    let (stem, label) = (stem(name).to_lowercase(), label.to_lowercase());
    stem.match_indices(&label).any(|(start, _)| {
        let (before, after) = (&stem[..start], &stem[start + label.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '_', '/']))
            && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}
