//! What comes before and after a decoder's layers: its embedding table, and its head or pool.

use std::sync::Arc;

use super::assembly::Assembly;
use super::layout::BODIES;
use crate::ops::{Head, Op, Pool, Pooling, Tensor};
use crate::{Error, Result};

/// The embedding table of this module, and the head. A tied pair is stored as either of the two,
/// or as both. A model that pools needs no head.
pub fn table_and_head(
    a: &mut Assembly,
    module: &str,
    rows: usize,
    tied: bool,
) -> Result<[Arc<Tensor>; 2]> {
    let outer = if a.body() == BODIES[1] { "language_model." } else { "" };
    let (table_name, head_name) =
        (&a.name(&format!("{module}.weight")), &format!("{outer}lm_head.weight"));
    if a.sentences.pooling.is_some() {
        a.spare.push(head_name.clone());
        let table = a.weights.matrix(table_name, rows, a.program.hidden_size)?;
        return Ok([table.clone(), table]);
    }
    let ([wants_table, wants_head], columns, weights) =
        (a.wants_ends(), a.hidden(), &mut a.weights);
    let (has_table, has_head) = (weights.stores(table_name), weights.stores(head_name));
    let mut take = |name, is_wanted: bool| {
        weights.skim(!is_wanted);
        weights.matrix(name, rows, columns).inspect(|_| weights.skim(!wants_table))
    };
    if tied && !(has_table && has_head) {
        let both = take(if has_head { head_name } else { table_name }, wants_table || wants_head)?;
        return Ok([both.clone(), both]);
    }
    let (table, head) = (take(table_name, wants_table)?, take(head_name, wants_head)?);
    if tied && wants_table && wants_head {
        if are_equal(&table, &head)? {
            return Ok([table.clone(), table]);
        }
        tracing::warn!("tie_word_embeddings is set, but {head_name} differs and is used");
    }
    Ok([table, head])
}

/// The last op of a decoder, under the final `norm`.
pub fn finish(
    a: &mut Assembly,
    norm: &str,
    weight: Arc<Tensor>,
    softcap: Option<f32>,
) -> Result<()> {
    a.leave_layers();
    let (norm, vocabulary) = (a.norm(norm, a.hidden())?, weight.rows);
    a.push(match &a.sentences.pooling {
        None => Op::Head(Head { norm, weight, softcap, vocabulary }),
        Some((Pooling::Last, _)) => Op::Pool(Pool { norm: Some(norm), pooling: Pooling::Last }),
        Some((_, place)) => {
            let problem = "is not supported for a decoder, which pools only its last token";
            return Err(Error::checkpoint(format!("{place} {problem}")));
        }
    });
    Ok(())
}

fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    const PIECE_BYTES: usize = 1 << 18;
    if a.element != b.element {
        return Ok(false);
    }
    let step = PIECE_BYTES.div_ceil(a.row_bytes());
    let mut pieces = [Vec::new(), Vec::new()];
    for start in (0..a.rows).step_by(step) {
        let rows = start..a.rows.min(start + step);
        for (tensor, piece) in [a, b].into_iter().zip(&mut pieces) {
            piece.resize(rows.len() * tensor.row_bytes(), 0);
            tensor.read_rows(rows.clone(), piece)?;
        }
        if pieces[0] != pieces[1] {
            return Ok(false);
        }
    }
    Ok(true)
}
