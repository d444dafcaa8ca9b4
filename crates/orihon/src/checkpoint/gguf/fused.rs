//! Tensors that the converter has stacked, cut back into the ones that transformers has.

use super::tensors::Tensors;
use crate::Result;
use crate::checkpoint::weights::Stored;

/// Cuts the module `joined` of every layer in two, of which the second has `rows`.
pub fn part(tensors: &mut Tensors, joined: &str, parts: [&str; 2], rows: usize) -> Result<()> {
    heights(tensors, joined).into_iter().try_for_each(|(name, height)| {
        cut(tensors, &name, joined, &[(parts[0], height.saturating_sub(rows)), (parts[1], rows)])
    })
}

/// Undoes `--fuse-qkv`. Queries are as wide as the input of `attn_output`, or twice that if they
/// are `gated`. A recurrent layer has no such matrix, and keeps its `attn_qkv`.
pub fn part_attention(tensors: &mut Tensors, gated: bool) -> Result<()> {
    const JOINED: &str = "attn_qkv";
    for (name, height) in heights(tensors, JOINED) {
        let output = name.replace(JOINED, "attn_output").replace(".bias", ".weight");
        let Some(&[_, width]) = tensors.get(&output).map(|own| &own.shape[..]) else { continue };
        let queries = if gated { 2 * width } else { width };
        let keys = height.saturating_sub(queries) / 2;
        cut(tensors, &name, JOINED, &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)])?;
    }
    Ok(())
}

/// Of a module's weights and biases in every layer, by name.
fn heights(tensors: &Tensors, module: &str) -> Vec<(String, usize)> {
    let endings = ["weight", "bias"].map(|parameter| format!(".{module}.{parameter}"));
    let own = tensors.iter().filter(|(name, _)| endings.iter().any(|end| name.ends_with(end)));
    own.map(|(name, stored)| (name.clone(), stored.shape[0])).collect()
}

/// Replaces a tensor of the module `joined` with views of its rows. `parts` are modules, each with
/// its height.
fn cut(tensors: &mut Tensors, name: &str, joined: &str, parts: &[(&str, usize)]) -> Result<()> {
    let Some(whole) = tensors.remove(name) else { return Ok(()) };
    let (element, row) = (whole.supported_element(name)?, &whole.shape[1..]);
    let columns: usize = row.iter().product();
    if parts.iter().any(|&(_, rows)| rows == 0)
        || parts.iter().map(|(_, rows)| rows).sum::<usize>() != whole.shape[0]
        || !columns.is_multiple_of(element.block_values())
    {
        let modules = Vec::from_iter(parts.iter().map(|(module, _)| *module)).join(", ");
        let problem =
            format!("is {:?} in {element}, which cannot be cut into {modules}", whole.shape);
        return Err(whole.fault(name, problem));
    }
    let mut offset = whole.offset;
    for &(module, rows) in parts {
        let (own, shape) = (name.replace(joined, module), [&[rows], row].concat());
        if tensors.insert(own.clone(), Stored { shape, offset, ..whole.clone() }).is_some() {
            return Err(whole.fault(name, format!("holds {own}, which is also stored by itself")));
        }
        offset += element.bytes(rows * columns) as u64;
    }
    Ok(())
}
