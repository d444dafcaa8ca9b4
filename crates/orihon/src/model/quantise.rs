//! Chooses a quantised format for each matrix of a floating-point model.

use std::collections::HashMap;
use std::sync::Arc;

use crate::ops::quant::Quant;
use crate::ops::{Element, Linear, Lookup, Op, Program, Tensor};
use crate::{Error, Result};

/// The head decides each token directly, and suffers most from few bits.
const FOR_HEAD: [Quant; 2] = [Quant::Q6K, Quant::Q8_0];

/// `element` is FP8 or a block format. The conversion itself happens as a backend reads the weights.
pub fn quantise(program: &mut Program, element: Element) -> Result<()> {
    for matrix in program.matrices() {
        let stored = matrix.fp8_tile().map_or(matrix.element, |_| Element::Fp8);
        if matches!(stored, Element::Fp8 | Element::Quant(_)) {
            let name = &matrix.name;
            return Err(Error::invalid(format!(
                "this model is quantised already ({name} is {stored}); load it as it is"
            )));
        }
    }
    match element {
        Element::Quant(quant) => to_blocks(program, quant),
        _ => to_fp8(program),
    }
    Ok(())
}

/// Routers stay as they are, since a small error there picks another expert.
fn products(program: &mut Program) -> impl Iterator<Item = &mut Linear> {
    program.ops.iter_mut().flat_map(Op::linears_mut).filter(|linear| !linear.is_router())
}

/// The embedding and the head stay as they are.
fn to_fp8(program: &mut Program) {
    for linear in products(program) {
        linear.weights = linear.weights.iter().map(Tensor::rounded_to_fp8).collect();
    }
}

fn to_blocks(program: &mut Program, quant: Quant) {
    let for_head = if quant == Quant::Q8_0 { &[quant][..] } else { &FOR_HEAD };
    // A matrix that is used twice stays one. The old ones are kept, so that no address recurs.
    let mut converted = HashMap::new();
    let mut change = |matrix: &mut Arc<Tensor>, choices: &[Quant]| {
        let new = || (matrix.clone(), convert(matrix, choices));
        *matrix = converted.entry(Arc::as_ptr(matrix)).or_insert_with(new).1.clone();
    };
    for op in program.ops.iter_mut().rev() {
        match op {
            Op::Head(head) => change(&mut head.weight, for_head),
            Op::Embed(op) if op.by == Lookup::Token => change(&mut op.table, &[quant, Quant::Q5_0]),
            _ => {}
        }
    }
    let matrices = products(program).flat_map(|linear| &mut linear.weights);
    matrices.for_each(|matrix| change(matrix, &[quant, Quant::Q5_0]));
    let planned = |element| for_head.iter().chain([&quant]).any(|&q| Element::Quant(q) == element);
    let others = converted.values().map(|(_, new)| new).filter(|new| !planned(new.element));
    if let Some(other) = others.min_by_key(|matrix| &matrix.name) {
        let Tensor { name, element, columns, .. } = &**other;
        let (wanted, block) = (quant.format().name, quant.format().values);
        tracing::info!(
            "{wanted} needs rows that are multiples of {block}; matrices such as {name}, with \
             {columns}, are {element}"
        );
    }
}

/// The matrix in the first of `choices` whose blocks divide its rows, or else as it is.
fn convert(matrix: &Arc<Tensor>, choices: &[Quant]) -> Arc<Tensor> {
    let fitting = choices.iter().find(|quant| matrix.columns.is_multiple_of(quant.format().values));
    matrix.converted(fitting.map_or(matrix.element, |&quant| Element::Quant(quant)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;

    fn program(shape: &str) -> Program {
        crate::model::build(&Checkpoint::open(shape, &|_| {}).unwrap()).unwrap().program
    }

    fn formats(shape: &str, quant: Quant) -> Vec<String> {
        let mut program = program(shape);
        quantise(&mut program, Element::Quant(quant)).unwrap();
        let mut names: Vec<_> =
            program.matrices().map(|matrix| matrix.element.to_string()).collect();
        names.dedup();
        names
    }

    #[test]
    fn the_head_keeps_more_bits_and_stays_tied() {
        assert_eq!(formats("random:llama-3-8b", Quant::Q4K), ["q4_k", "q6_k"]);
        assert_eq!(formats("random:llama-3.2-1b", Quant::Q4_0), ["q6_k", "q4_0"]);
        assert_eq!(formats("random:llama-3-8b", Quant::Q8_0), ["q8_0"]);
    }

    #[test]
    fn rows_that_are_no_multiple_of_256_get_a_format_of_smaller_blocks() {
        assert_eq!(formats("random:smollm2-135m", Quant::Q4K)[..3], ["q8_0", "q5_0", "q4_k"]);
    }

    #[test]
    fn a_quantised_model_is_not_quantised_again() {
        for first in [Element::Quant(Quant::Q8_0), Element::Fp8] {
            let mut program = program("random:smollm2-135m");
            quantise(&mut program, first).unwrap();
            let error = quantise(&mut program, Element::Quant(Quant::Q4_0)).unwrap_err();
            assert!(error.to_string().contains(&format!("is {first}); load it")), "{error}");
        }
    }

    #[test]
    fn fp8_spares_the_embedding_and_the_head() {
        let mut program = program("random:tiny");
        quantise(&mut program, Element::Fp8).unwrap();
        let mut shared =
            Vec::from_iter(program.matrices().map(|matrix| Some(matrix.fp8_tile()?[1])));
        shared.dedup();
        assert_eq!(shared, [None, Some(128), Some(256), Some(128), Some(256), None]);
    }
}
