//! The choice of a kernel for each product.

use std::collections::{HashMap, HashSet};

use super::blas::Blas;
use super::blas_products::BlasProducts;
use super::buffers::Buffers;
use super::design::{Design, Loading};
use super::kernel::Spec;
use super::linear::{Outline, Product, Role};
use super::preparation::Rows;
use super::product::{
    Curve, Epilogue, Flavour, Inputs, Matrix, Packed, Packing, Plain, Results, Storage, Tiled,
    Widener,
};
use crate::Result;
use crate::device::cuda::{DeviceBuffer, Stream};

/// With more rows, quantised weights are widened once for all of them.
const MOST_PACKED_ROWS: usize = 128;

/// The kernels for all products of a program.
pub struct Multiplier {
    deterministic: bool,
    blas: BlasProducts,
    /// cuBLASLt takes the flavours that are not here.
    kernels: HashMap<Flavour, Own>,
    wideners: HashMap<Storage, Widener>,
    /// For the weights of any one op, in bf16.
    widened: DeviceBuffer,
}

enum Own {
    Tiled(Tiled),
    Packed(Packed),
    Plain(Plain),
}

/// Those that have kernels of our own.
fn flavours(design: Design) -> HashSet<Flavour> {
    let of_product = |outline: Outline| {
        let (curve, grouped) = (Curve::of(outline.activation), outline.role == Role::Experts);
        let stored = design.placement.of(outline.weights).map(|stack| stack.storage);
        let storages = stored.chain(outline.widens.then_some(Storage::Wide));
        Vec::from_iter(storages.map(|storage| Flavour { storage, curve, grouped }))
    };
    let on_hopper = design.setting.target.on_hopper;
    let is_ours = |own: &Flavour| on_hopper || own.grouped || own.storage.is_packed();
    Outline::all(design).flat_map(of_product).filter(is_ours).collect()
}

fn packings(design: Design) -> HashSet<Packing> {
    let packing = |storage| if let Storage::Packed(own) = storage { Some(own) } else { None };
    design.placement.stacks.iter().filter_map(|stack| packing(stack.storage)).collect()
}

/// The most rows that the kernel for these experts takes at once.
pub fn most_segment_rows(design: Design, outline: &Outline) -> usize {
    match design.placement.of(outline.weights).any(|stack| stack.storage.is_packed()) {
        true => Packed::SEGMENT_ROWS,
        false if design.setting.target.on_hopper => Tiled::SEGMENT_ROWS,
        false => Plain::SEGMENT_ROWS,
    }
}

impl Multiplier {
    pub fn specs(design: Design) -> Vec<Spec> {
        let (target, format) = (design.setting.target, design.format());
        let mut specs = Vec::from_iter(Outline::all(design).filter_map(|own| own.treatment.spec()));
        specs.extend(BlasProducts::specs(design.placement.element));
        specs.extend(packings(design).into_iter().map(Widener::spec));
        for flavour in flavours(design) {
            match flavour.storage {
                Storage::Packed(packing) => specs.extend(Packed::specs(packing, flavour, target)),
                _ if target.on_hopper => specs.extend(Tiled::specs(flavour, format)),
                _ => specs.extend(Plain::specs(flavour.curve, format)),
            }
        }
        specs
    }

    /// Of the widened weights, and of all biases and orders: experts' can be large.
    pub fn bytes(design: Design) -> usize {
        let biases = Outline::all(design).flat_map(|own| own.biases).map(size_of_val);
        let orders = Outline::all(design).map(|own| own.treatment.order_bytes());
        Self::widened_bytes(design) + biases.chain(orders).sum::<usize>()
    }

    fn widened_bytes(design: Design) -> usize {
        let widened = Outline::all(design).filter(|outline| outline.widens);
        widened.map(|own| Storage::Wide.bytes(own.height(), own.treatment.width)).max().unwrap_or(0)
    }

    pub fn new(loading: Loading, blas: Blas) -> Result<Self> {
        let Loading { design, gpu, kernels, .. } = loading;
        let (target, format) = (design.setting.target, design.format());
        let own = |flavour: Flavour| match flavour.storage {
            Storage::Packed(packing) => Own::Packed(Packed::new(kernels, packing, flavour, target)),
            _ if target.on_hopper => Own::Tiled(Tiled::new(kernels, target, flavour, format)),
            _ => Own::Plain(Plain::new(kernels, flavour.curve, format)),
        };
        let widener = |packing| (Storage::Packed(packing), Widener::new(kernels, packing));
        Ok(Self {
            deterministic: design.setting.deterministic,
            blas: BlasProducts::new(loading, blas),
            kernels: flavours(design).into_iter().map(|flavour| (flavour, own(flavour))).collect(),
            wideners: packings(design).into_iter().map(widener).collect(),
            widened: DeviceBuffer::new(gpu, Self::widened_bytes(design))?,
        })
    }

    /// Whether few rows of it go to a kernel that can fuse. That rounds in other places.
    pub fn can_fuse(&self, product: &Product) -> bool {
        let is_ours =
            |matrix| self.kernels.contains_key(&Flavour::of(matrix, &product.results(0, 0)));
        !self.deterministic && product.weights.matrices.iter().all(is_ours)
    }

    /// Prepares the rows in `buffers.prepared`, if they need it.
    ///
    /// # Safety
    /// The buffers, the rows and the results fit the product, and its weights have arrived.
    pub unsafe fn multiply(
        &mut self,
        stream: &Stream,
        buffers: &Buffers,
        product: &Product,
        rows: Rows,
        results: Results,
    ) -> Result<()> {
        let prepared =
            Inputs { start: buffers.prepared.address(), scales: buffers.scales.address() };
        // SAFETY: the caller's promise.
        unsafe {
            let inputs = match results.ends_a_norm() {
                true => Inputs::wide(results.norm.weighed),
                false => product.prepare(stream, rows, prepared)?,
            };
            self.multiply_prepared(stream, buffers, product, inputs, results)
        }
    }

    /// # Safety
    /// As for [`multiply`](Self::multiply). The results have segments if the product is of experts.
    pub unsafe fn multiply_prepared(
        &mut self,
        stream: &Stream,
        buffers: &Buffers,
        product: &Product,
        inputs: Inputs,
        results: Results,
    ) -> Result<()> {
        let (matrices, first) = (&product.weights.matrices, product.weights.matrices[0]);
        let widens = product.widens && results.rows as usize > MOST_PACKED_ROWS;
        let (start, mut height) = (self.widened.address(), 0);
        // SAFETY: the caller's promise, and `widened` holds the weights of any layer's product.
        unsafe {
            for matrix in matrices {
                let place = start + Storage::Wide.bytes(height, first.width) as u64;
                if widens && matrix.storage.is_packed() {
                    let parts = (matrix, results.epilogue.factors());
                    self.wideners[&matrix.storage].widen(stream, parts, place)?;
                } else if widens {
                    stream.copy(
                        matrix.start,
                        place,
                        Storage::Wide.bytes(matrix.height, matrix.width),
                    )?;
                } else {
                    let own =
                        if matrices.len() > 1 { results.of_part(height, matrix) } else { results };
                    self.launch(stream, buffers, (matrix, true), inputs, own)?;
                }
                height += matrix.height;
            }
            let widened = Matrix { storage: Storage::Wide, start, height, ..first };
            if widens {
                self.launch(stream, buffers, (&widened, false), inputs, results)
            } else {
                Ok(())
            }
        }
    }

    /// # Safety
    /// As for [`Tiled::multiply`].
    unsafe fn launch(
        &mut self,
        stream: &Stream,
        buffers: &Buffers,
        (matrix, constant): (&Matrix, bool),
        inputs: Inputs,
        results: Results,
    ) -> Result<()> {
        let flavour = Flavour::of(matrix, &results);
        let has_choice = matrix.storage == Storage::Wide && !flavour.grouped && !self.deterministic;
        // SAFETY: the caller's promise.
        unsafe {
            match self.kernels.get(&flavour).filter(|_| !has_choice || !cublas_is_faster(&results))
            {
                Some(Own::Tiled(own)) => own.multiply(stream, (matrix, constant), inputs, results),
                Some(Own::Packed(own)) => own.multiply(stream, matrix, inputs.start, results),
                Some(Own::Plain(own)) => {
                    own.multiply(stream, (matrix, [1, 0]), inputs.start, results)
                }
                None => self.blas.multiply(stream, buffers, matrix, inputs.start, results),
            }
        }
    }
}

/// Ours always does an activation, which it fuses. So Hopper has no buffer for a gate's halves.
fn cublas_is_faster(results: &Results) -> bool {
    results.rows > 64 && !matches!(results.epilogue, Epilogue::Gate | Epilogue::Activate)
}
