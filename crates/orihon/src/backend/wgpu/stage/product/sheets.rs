//! Divides matrices among buffers, since a shader reaches only so much of one.

use std::ops::Range;
use std::sync::Arc;

use super::packing::{PANEL_ROWS, Packing};
use crate::backend::wgpu::stage::design::{Design, Held};
use crate::ops::Tensor;

/// A grid has at most 65,535 workgroups on an axis.
const MAX_PANELS: usize = 65_535;

/// Some rows of a matrix. On the device they are whole panels.
#[derive(Debug, Clone)]
pub struct Strip {
    pub tensor: Arc<Tensor>,
    pub rows: Range<usize>,
}

/// What one buffer holds.
#[derive(Debug, Clone, PartialEq)]
pub struct Sheet {
    pub packing: Packing,
    pub strips: Vec<Strip>,
}

/// A sheet's part in a product: `height` rows of each of `matrices`.
#[derive(Debug, Clone)]
pub struct Piece {
    pub sheet: Held,
    pub packing: Packing,
    pub matrices: Range<usize>,
    pub first_row: usize,
    pub height: usize,
}

impl PartialEq for Strip {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.tensor, &other.tensor) && self.rows == other.rows
    }
}

impl Strip {
    fn whole(tensor: &Arc<Tensor>) -> Self {
        Self { tensor: tensor.clone(), rows: 0..tensor.rows }
    }

    pub fn cut(&self, rows: usize) -> impl Iterator<Item = Self> {
        let from =
            move |start| Self { rows: start..self.rows.end.min(start + rows), ..self.clone() };
        self.rows.clone().step_by(rows).map(from)
    }
}

impl Sheet {
    pub fn strip_bytes(&self, strip: &Strip) -> usize {
        strip.rows.len().div_ceil(PANEL_ROWS) * self.packing.panel_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.strips.iter().map(|strip| self.strip_bytes(strip)).sum()
    }
}

impl Design {
    /// One matrix that is `weights` stacked by rows.
    pub fn stack(&mut self, weights: &[Arc<Tensor>]) -> Vec<Piece> {
        let mut runs = Vec::<Vec<Strip>>::new();
        for whole in weights.iter().map(Strip::whole) {
            let most = self.most_rows(Packing::of(&whole.tensor));
            for strip in whole.cut(most) {
                let joins = |run: &&mut Vec<Strip>| {
                    Packing::of(&run[0].tensor) == Packing::of(&strip.tensor)
                        && height(run).is_multiple_of(PANEL_ROWS)
                        && height(run) + strip.rows.len() <= most
                };
                match runs.last_mut().filter(joins) {
                    Some(run) => run.push(strip),
                    None => runs.push(vec![strip]),
                }
            }
        }
        let mut end = 0;
        let piece = |run: Vec<Strip>| {
            let rows = end..end + height(&run);
            end = rows.end;
            self.piece(run, 0..1, rows)
        };
        runs.into_iter().map(piece).collect()
    }

    /// Separate matrices of one shape.
    pub fn bank(&mut self, weights: &[Arc<Tensor>]) -> Vec<Piece> {
        let (mut pieces, mut first) = (Vec::new(), 0);
        for alike in weights.chunk_by(|a, b| Packing::of(a) == Packing::of(b)) {
            let (rows, most) = (alike[0].rows, self.most_rows(Packing::of(&alike[0])));
            for together in alike.chunks((most / rows.next_multiple_of(PANEL_ROWS)).max(1)) {
                for Strip { rows, .. } in Strip::whole(&together[0]).cut(most) {
                    let strip = |own| Strip { rows: rows.clone(), ..Strip::whole(own) };
                    let strips = together.iter().map(strip).collect();
                    pieces.push(self.piece(strips, first..first + together.len(), rows));
                }
                first += together.len();
            }
        }
        pieces
    }

    fn most_rows(&self, packing: Packing) -> usize {
        let panels = self.setting.abilities.binding_bytes / packing.panel_bytes();
        panels.clamp(1, MAX_PANELS) * PANEL_ROWS
    }

    /// A tied head finds the embedding's sheets.
    fn piece(&mut self, strips: Vec<Strip>, matrices: Range<usize>, rows: Range<usize>) -> Piece {
        let packing = Packing::of(&strips[0].tensor);
        let sheet = Sheet { packing, strips };
        let index = self.sheets.iter().position(|known| *known == sheet).unwrap_or_else(|| {
            self.sheets.push(sheet);
            self.sheets.len() - 1
        });
        let (first_row, height) = (rows.start, rows.len());
        Piece { sheet: Held::Sheet(index), packing, matrices, first_row, height }
    }
}

fn height(strips: &[Strip]) -> usize {
    strips.iter().map(|strip| strip.rows.len()).sum()
}
