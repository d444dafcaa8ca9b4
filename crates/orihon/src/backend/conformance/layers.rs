//! The cases for the ops that lead from hidden states to hidden states.

use super::programs::{Heads, Maker};
use super::reference::{self, Matrix};
use super::rig::{Rig, Sequence};
use super::{Failure, Run, Verdict, within, worst};
use crate::backend::Backend;
use crate::memory::Pool;
use crate::ops::quant::Quant;
use crate::ops::{
    Buffer, CacheGroup, Element, Embed, Entry, Epilogue, Form, Input, Lookup, Op, Outcome, Output,
};

const ELEMENTS: [Element; 3] = [Element::Bf16, Element::F16, Element::F32];
/// Long prefills, single tokens, and the short runs between.
pub const MIXED: &[usize] = &[150, 1, 1, 37, 3, 1, 260, 1, 1, 1];

const fn heads(
    query_heads: usize,
    kv_heads: usize,
    head_size: usize,
    window: Option<usize>,
) -> Heads {
    Heads {
        query_heads,
        group: CacheGroup { layers: 1, kv_heads, head_size, window, form: Form::Keys },
        qk_norm: false,
    }
}

const USUAL: Heads = heads(4, 2, 64, None);

pub fn check(backend: &dyn Backend, run: Run) {
    for element in ELEMENTS {
        run(format!("embedding, {element}"), &|| embedding(backend, element));
        for (hidden, inner) in [(72, 104), (576, 160)] {
            let name = format!("gated product, {element}, {hidden} by {inner}");
            run(name, &|| feed_forward(backend, element, hidden, inner));
        }
    }
    for element in Quant::ALL.iter().copied().map(Element::Quant) {
        run(format!("embedding, {element}"), &|| embedding(backend, element));
        run(format!("gated product, {element}"), &|| feed_forward(backend, element, 256, 256));
    }
    run("stacked product of mixed formats".into(), &|| stacked(backend));
    run("stacked product of quantised formats".into(), &|| stacked_quants(backend));
    run("stacked product that ends unquantised".into(), &|| wide_ending(backend));
    run("gated product, reordered inputs".into(), &|| reordered(backend));
    for (name, tile) in [("rows", [1, 384]), ("tiles", [128, 128])] {
        run(format!("gated product, fp8 with scales for {name}"), &|| in_fp8(backend, tile));
    }
    for (name, element, fp8_tile) in [
        ("bf16", Element::Bf16, None),
        ("q4_k", Element::Quant(Quant::Q4K), None),
        ("fp8", Element::Bf16, Some([128, 128])),
    ] {
        run(format!("two whole layers, {name}"), &|| whole_layers(backend, element, fp8_tile));
    }
    let shapes = [
        heads(3, 3, 32, Some(19)),
        heads(7, 1, 64, None),
        heads(20, 1, 32, None),
        heads(2, 1, 80, Some(300)),
        Heads { qk_norm: true, ..heads(4, 1, 128, None) },
        heads(12, 2, 128, Some(100)),
        heads(2, 2, 64, Some(5)),
        heads(1, 1, 256, None),
        heads(2, 2, 40, None),
    ];
    for shape in shapes {
        let CacheGroup { kv_heads, head_size, window, .. } = shape.group;
        let window = window.map(|keys| format!(", window {keys}")).unwrap_or_default();
        let name =
            format!("attention, {} on {kv_heads} heads of {head_size}{window}", shape.query_heads);
        run(name, &|| attention(backend, Element::F16, &[shape], &[530, 41, 1]));
    }
    let twice = Heads { group: CacheGroup { layers: 2, ..USUAL.group }, ..USUAL };
    let two_groups = [twice, heads(2, 1, 32, Some(7))];
    run("attention, two cache groups".into(), &|| {
        attention(backend, Element::F16, &two_groups, &[90, 33])
    });
    for &kv_type in backend.cache_types() {
        run(format!("attention, {kv_type} cache"), &|| {
            attention(backend, kv_type, &[heads(4, 2, 80, None)], &[300, 17])
        });
        run(format!("attention, stale NaN in a {kv_type} cache"), &|| {
            stale_pages(backend, kv_type)
        });
        run(format!("attention, a later NaN in a {kv_type} cache"), &|| {
            later_nan(backend, kv_type)
        });
    }
    run("attention, 2,100 keys".into(), &|| {
        attention(backend, Element::F16, &[heads(2, 1, 32, None)], &[2100])
    });
    run("attention, values that overflow the cache".into(), &|| overflow(backend));
    run("attention, more heads than multiprocessors".into(), &|| {
        attention(backend, Element::F16, &[heads(135, 45, 64, None)], &[60, 9])
    });
    run("attention, bf16 heads of 128".into(), &|| {
        attention(backend, Element::Bf16, &[heads(4, 1, 128, None)], &[300, 17])
    });
    run("attention, blocks that move and sleep".into(), &|| restless(backend, &two_groups));
    run("attention, the last blocks that it can have".into(), &|| far_pages(backend));
    if backend.is_invariant() {
        for &kv_type in backend.cache_types() {
            run(format!("the same bits in any batch, {kv_type} cache"), &|| {
                invariance(backend, kv_type)
            });
        }
    }
}

pub fn inputs(maker: &mut Maker, lengths: &[usize]) -> Vec<Sequence> {
    let width = maker.program.hidden_size;
    lengths.iter().map(|&rows| (0..rows).map(|_| maker.vector(width, 0.0, 1.0)).collect()).collect()
}

/// The worst error in any row, as a share of what the program adds to that row.
pub fn error(maker: &Maker, inputs: &[Sequence], outputs: &[Sequence]) -> Result<f64, Failure> {
    let widen = |rows: &Sequence| -> Matrix {
        rows.iter().map(|row| row.iter().copied().map(f64::from).collect()).collect()
    };
    let distance =
        |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    let mut errors = Vec::new();
    for (input, output) in inputs.iter().map(widen).zip(outputs.iter().map(widen)) {
        let expected = reference::run(&maker.program, input.clone())?;
        let share = |row: usize| {
            distance(&output[row], &expected[row]) / distance(&input[row], &expected[row])
        };
        errors.extend((0..input.len()).map(share));
    }
    Ok(worst(errors))
}

fn embedding(backend: &dyn Backend, element: Element) -> Verdict {
    let width = 2 * 36usize.next_multiple_of(element.block_values());
    let mut maker = Maker::new(element, width);
    let table = maker.tensor(403, width, 1.0);
    maker.program.ops.push(Op::Embed(Embed::new(table.clone(), Lookup::Token)));
    let (mut rig, tokens) = (Rig::new(backend, &maker.program, None)?, [402, 0, 17, 17, 384]);
    let input = Input::Tokens(tokens.into());
    let outcomes = rig.step(vec![Entry::new(0, input, Vec::new(), Output::Hidden)])?;
    let [Outcome::Hidden(rows)] = &outcomes[..] else {
        return Err(Failure(format!("{outcomes:?}")));
    };
    let table = reference::matrix(&table)?;
    let pairs = (0..tokens.len()).flat_map(|i| rows[i].iter().zip(&table[tokens[i] as usize]));
    within(worst(pairs.map(|(&got, wanted)| (f64::from(got) - wanted).abs())), rig.tolerance())
}

/// Every row count from 1 to 20, and then a large one.
fn products(backend: &dyn Backend, mut maker: Maker) -> Verdict {
    let (inputs, pieces) = (inputs(&mut maker, &[400]), Vec::from_iter((1..=20).chain([190])));
    let mut rig = Rig::new(backend, &maker.program, None)?;
    within(error(&maker, &inputs, &rig.run(&inputs, &pieces)?)?, rig.tolerance())
}

fn feed_forward(backend: &dyn Backend, element: Element, hidden: usize, inner: usize) -> Verdict {
    let mut maker = Maker::new(element, hidden);
    maker.feed_forward(inner, [hidden < 100; 2]);
    products(backend, maker)
}

fn reordered(backend: &dyn Backend) -> Verdict {
    let mut maker = Maker::new(Element::Quant(Quant::Q4_0), 256);
    maker.feed_forward(256, [false, false]);
    for op in &mut maker.program.ops {
        if let Op::Linear(linear) = op {
            linear.input_order = Some((0..256).map(|column| (37 * column + 11) % 256).collect());
        }
    }
    products(backend, maker)
}

fn stacked(backend: &dyn Backend) -> Verdict {
    let mut maker = Maker::new(Element::Bf16, 128);
    maker.project(&[40, 8, 72], true, Epilogue::Store, Buffer::Inner);
    let others = [(Element::F32, 8), (Element::Quant(Quant::Q5_1), 72)].map(|(element, rows)| {
        maker.element = element;
        maker.tensor(rows, 128, 0.1)
    });
    maker.element = Element::F16;
    maker.last_linear().weights[1..].clone_from_slice(&others);
    maker.add_back(Buffer::Inner, 120, false);
    products(backend, maker)
}

fn stacked_quants(backend: &dyn Backend) -> Verdict {
    let mut maker = Maker::new(Element::Quant(Quant::Q4K), 1280);
    maker.project(&[48, 24, 16, 168], true, Epilogue::Store, Buffer::Inner);
    maker.element = Element::Quant(Quant::Q6K);
    let last = maker.tensor(168, 1280, 0.03);
    maker.last_linear().weights[3] = last;
    maker.add_back(Buffer::Inner, 256, true);
    products(backend, maker)
}

/// After another product, whose norm it may share.
fn wide_ending(backend: &dyn Backend) -> Verdict {
    let mut maker = Maker::new(Element::Quant(Quant::Q4_0), 128);
    for _ in 0..2 {
        maker.project(&[96, 32], false, Epilogue::Store, Buffer::Inner);
        let quantised = std::mem::replace(&mut maker.element, Element::F32);
        let small = [12, 20].map(|rows| maker.tensor(rows, 128, 0.1));
        maker.last_linear().weights.extend(small);
        maker.element = quantised;
        maker.add_back(Buffer::Inner, 160, false);
    }
    products(backend, maker)
}

fn in_fp8(backend: &dyn Backend, tile: [usize; 2]) -> Verdict {
    let mut maker = Maker::new(Element::Bf16, 384);
    maker.fp8_tile = Some(tile);
    maker.feed_forward(336, [true, false]);
    products(backend, maker)
}

/// A backend may fuse neighbouring ops when there are few rows. Each step has a row of each
/// sequence that is left, so all counts up to 36 occur.
fn whole_layers(backend: &dyn Backend, element: Element, fp8_tile: Option<[usize; 2]>) -> Verdict {
    let is_quantised = matches!(element, Element::Quant(_));
    let mut maker = Maker::new(element, if is_quantised { 256 } else { 208 });
    maker.fp8_tile = fp8_tile;
    for shape in [heads(4, 2, 64, None), heads(2, 1, 128, None)] {
        let first = maker.program.ops.len();
        maker.attention(shape);
        let (width, rows) =
            (maker.program.hidden_size, shape.group.kv_heads * shape.group.head_size);
        maker.element = if is_quantised { Element::Quant(Quant::Q6K) } else { element };
        let values = maker.tensor(rows, width, (width as f32).powf(-0.5));
        let bias = maker.vector(512, 0.0, 0.5);
        if let Op::Linear(qkv) = &mut maker.program.ops[first] {
            (qkv.weights[2], qkv.bias) = (values, Some(bias));
        }
        maker.element = element;
        maker.feed_forward(256, [false, true]);
    }
    let inputs = inputs(&mut maker, &Vec::from_iter((1..=35).chain([70])));
    let mut rig = Rig::new(backend, &maker.program, None)?;
    let decoded = error(&maker, &inputs, &rig.run(&inputs, &[1])?)?;
    let in_runs = error(&maker, &inputs[35..], &rig.run(&inputs[35..], &[5, 20])?)?;
    within(worst([decoded, in_runs]), rig.tolerance())
}

fn attending(element: Element, groups: &[Heads]) -> Maker {
    let mut maker = Maker::new(element, 64);
    groups.iter().for_each(|&heads| maker.attention(heads));
    maker
}

/// A mixed schedule, then one that ends the longest sequence with single tokens.
fn attention(
    backend: &dyn Backend,
    element: Element,
    groups: &[Heads],
    lengths: &[usize],
) -> Verdict {
    let weights = if ELEMENTS.contains(&element) { element } else { Element::F16 };
    let mut maker = attending(weights, groups);
    let inputs = inputs(&mut maker, lengths);
    let mut rig = Rig::new(backend, &maker.program, Some(element))?;
    let mixed = error(&maker, &inputs, &rig.run(&inputs, MIXED)?)?;
    let most = lengths[0] - 20;
    let pieces = [vec![100; most / 100], vec![most % 100], vec![1; 20]].concat();
    let decoded = error(&maker, &inputs[..1], &rig.run(&inputs[..1], &pieces)?)?;
    within(worst([mixed, decoded]), rig.tolerance())
}

fn stale_pages(backend: &dyn Backend, kv_type: Element) -> Verdict {
    let mut maker = attending(Element::F16, &[USUAL]);
    let inputs = inputs(&mut maker, &[155, 3, 21]);
    let mut rig = Rig::new(backend, &maker.program, Some(kv_type))?;
    rig.run(&[vec![vec![f32::NAN; 64]; 512]], &[128])?;
    within(error(&maker, &inputs, &rig.run(&inputs, &[1, 1, 70, 1, 1, 2])?)?, rig.tolerance())
}

/// Earlier positions may be shared with other sequences, so they have to stay sound.
fn later_nan(backend: &dyn Backend, kv_type: Element) -> Verdict {
    const SOUND: usize = 33;
    let mut maker = attending(Element::F16, &[USUAL]);
    let mut inputs = inputs(&mut maker, &[100]);
    inputs[0][SOUND].fill(f32::NAN);
    let mut rig = Rig::new(backend, &maker.program, Some(kv_type))?;
    let outputs = rig.run(&inputs, &[100])?;
    all_spoilt(&outputs[0][SOUND..])?;
    inputs[0].truncate(SOUND);
    within(error(&maker, &inputs, &outputs)?, rig.tolerance())
}

fn overflow(backend: &dyn Backend) -> Verdict {
    let mut maker = attending(Element::Bf16, &[USUAL]);
    if let Op::Linear(qkv) = &mut maker.program.ops[0] {
        qkv.bias = Some([vec![0.0; qkv.rows() - 1], vec![1e5]].concat());
    }
    let inputs = inputs(&mut maker, &[40]);
    all_spoilt(&Rig::new(backend, &maker.program, Some(Element::F16))?.run(&inputs, &[38, 1])?[0])
}

fn all_spoilt(rows: &[Vec<f32>]) -> Verdict {
    match rows.iter().flatten().all(|value| value.is_nan()) {
        true => Ok("reported".into()),
        false => Err(Failure("a value that is not finite went unnoticed".into())),
    }
}

fn restless(backend: &dyn Backend, groups: &[Heads]) -> Verdict {
    let mut maker = attending(Element::F16, groups);
    let inputs = inputs(&mut maker, &[200, 70]);
    let mut rig = Rig::new(backend, &maker.program, None)?;
    rig.restless = true;
    within(error(&maker, &inputs, &rig.run(&inputs, &[90, 1])?)?, rig.tolerance())
}

fn far_pages(backend: &dyn Backend) -> Verdict {
    let mut maker = attending(Element::F16, &[USUAL]);
    let inputs = inputs(&mut maker, &[200]);
    let mut rig = Rig::new(backend, &maker.program, None)?;
    rig.first_block = rig.stage.limits().blocks[0] - 64;
    let outputs = rig.run(&inputs, MIXED)?;
    match rig.stage.footprint().cache_bytes {
        bytes @ 0x400_0001.. if Pool::supports(backend.device()) => {
            Err(Failure(format!("{bytes} bytes were committed for 200 positions")))
        }
        _ => within(error(&maker, &inputs, &outputs)?, rig.tolerance()),
    }
}

fn invariance(backend: &dyn Backend, kv_type: Element) -> Verdict {
    let mut maker = attending(Element::Bf16, &[heads(6, 2, 64, None), heads(2, 1, 32, Some(270))]);
    maker.feed_forward(168, [true, false]);
    maker.element = Element::Quant(Quant::Q4_0);
    maker.project(&[256], false, Epilogue::Store, Buffer::Inner);
    maker.element = Element::Quant(Quant::Q6K);
    maker.add_back(Buffer::Inner, 256, false);
    maker.fp8_tile = Some([1, 64]);
    maker.project(&[48], false, Epilogue::Store, Buffer::Inner);
    maker.add_back(Buffer::Inner, 48, false);
    let inputs = inputs(&mut maker, &[600, 45, 300]);
    let mut rig = Rig::deterministic(backend, &maker.program, kv_type)?;
    same_in_any_batch(&mut rig, &inputs)
}

/// Of the first of several sequences. The second fits a step.
pub fn same_in_any_batch(rig: &mut Rig, inputs: &[Sequence]) -> Verdict {
    // A cache may take its scales from the first step.
    rig.run(&inputs[1..2], &[45])?;
    let alone = rig.run(&inputs[..1], &[1])?.remove(0);
    for pieces in [&[600], MIXED, &[2, 5, 4]] {
        let among_others = rig.run(inputs, pieces)?.remove(0);
        if let Some(row) = (0..alone.len()).find(|&row| alone[row] != among_others[row]) {
            return Err(Failure(format!("position {row} differs in pieces of {pieces:?}")));
        }
    }
    Ok("identical".into())
}
