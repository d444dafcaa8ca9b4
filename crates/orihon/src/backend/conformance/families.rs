//! The cases for the ops and options that only some model families have.

use super::layers::{MIXED, error, inputs, same_in_any_batch};
use super::programs::{Heads, Maker};
use super::rig::Rig;
use super::{Run, Verdict, within};
use crate::backend::Backend;
use crate::ops::Buffer::{Attended, Branch, Hidden, Inner, PerLayer, Qkv, Scores};
use crate::ops::quant::Quant;
use crate::ops::{
    Activation, Attend, Buffer, CacheGroup, CacheLayer, Element, Epilogue, Experts, Form, Linear,
    Norm, Normalise, Op, PerHead, Recur, RopeAndStore, Routing,
};

const WIDTH: usize = 96;

type Build<'a> = &'a dyn Fn(&mut Maker);

pub fn check(backend: &dyn Backend, run: Run) {
    let plain = Routing::top(2, 5);
    let grouped = Routing {
        sigmoid: true,
        corrections: Some(Maker::new(Element::F32, 0).vector(12, 0.0, 0.3)),
        groups: [4, 2],
        scales: (1..=12).map(|expert| expert as f32 / 4.0).collect(),
        ..Routing::top(3, 12)
    };
    let unscaled = Routing { renormalises: false, ..plain.clone() };
    let cases: [(&str, Build); 18] = [
        ("activations and layer norms", &activations),
        ("norms after products, and inputs for each layer", &sandwich),
        ("attention with a softcap, ALiBi, sinks and gates", &bent_attention),
        ("attention with partial RoPE, normed values and shared keys", &shared_keys),
        ("attention of an encoder", &encoder),
        ("attention with heads of 512", &wide_heads),
        ("latent attention", &|maker| latent(maker, [18, 24, 16, 80, 8])),
        ("latent attention of 512 + 64", &|maker| latent(maker, [4, 16, 64, 512, 40])),
        ("recurrent layers", &|maker| recurrent(maker, [24, 40])),
        ("recurrent layers with keys of 128", &|maker| recurrent(maker, [128, 72])),
        ("experts", &|maker| experts(maker, &plain, None)),
        ("experts in groups, and a shared one", &|maker| experts(maker, &grouped, Some(false))),
        ("experts beside a gated one", &|maker| experts(maker, &unscaled, Some(true))),
        ("experts in mxfp4", &|maker| {
            maker.element = Element::Quant(Quant::Mxfp4);
            experts(maker, &plain, Some(true));
        }),
        ("experts with reordered inputs", &|maker| {
            maker.element = Element::Quant(Quant::Q4_0);
            experts(maker, &plain, Some(false));
            let op = maker.program.ops.last_mut().expect("it was added");
            // The first expert keeps its order.
            for (shift, linear) in (0..).zip(op.linears_mut()).skip(2) {
                let width = linear.weights[0].columns as u32;
                linear.input_order = Some((0..width).map(|at| (37 * at + shift) % width).collect());
            }
        }),
        ("experts in fp8 with scales for rows", &|maker| {
            maker.fp8_tile = Some([1, 160]);
            experts(maker, &plain, Some(false));
        }),
        ("experts in fp8 with scales for tiles", &|maker| {
            (maker.fp8_tile, maker.program.hidden_size) = (Some([128, 128]), 656);
            experts(maker, &Routing::top(2, 3), None);
        }),
        ("72 experts in groups", &|maker| {
            maker.program.hidden_size = 32;
            experts(maker, &Routing { groups: [8, 4], ..Routing::top(6, 72) }, None);
        }),
    ];
    for (name, build) in cases {
        run(name.into(), &|| {
            let mut maker = Maker::new(Element::Bf16, WIDTH);
            build(&mut maker);
            conforms(backend, maker)
        });
    }
}

/// Blocks move and the stage sleeps after each step, and then the bits have to be the same.
fn conforms(backend: &dyn Backend, mut maker: Maker) -> Verdict {
    let inputs = inputs(&mut maker, &[300, 41, 1]);
    let (mut rig, is_encoder) =
        (Rig::new(backend, &maker.program, None)?, maker.program.is_encoder());
    rig.restless = true;
    let outputs = rig.run(&inputs, if is_encoder { &[300] } else { MIXED })?;
    if backend.is_invariant() && !is_encoder {
        let kv_type = rig.stage.footprint().kv_type;
        same_in_any_batch(&mut Rig::deterministic(backend, &maker.program, kv_type)?, &inputs)?;
    }
    within(error(&maker, &inputs, &outputs)?, rig.tolerance())
}

fn layer_norm(maker: &mut Maker, width: usize) -> Norm {
    Norm { bias: Some(maker.vector(width, 0.3, 0.2)), ..maker.norm(width) }
}

fn activations(maker: &mut Maker) {
    let kinds = [Activation::Gelu, Activation::TanhGelu, Activation::Clamped(0.7)];
    for epilogue in
        kinds.into_iter().flat_map(|kind| [Epilogue::Activate(kind), Epilogue::Gate(kind)])
    {
        maker.project(&vec![72; epilogue.factors()], true, epilogue, Inner);
        maker.last_linear().norm = Some(layer_norm(maker, WIDTH));
        maker.add_back(Inner, 72, true);
    }
}

fn normalise(maker: &mut Maker, [input, output]: [Buffer; 2], [width, run]: [usize; 2]) {
    let norm = if input == Hidden { layer_norm(maker, run) } else { maker.norm(run) };
    maker.program.ops.push(Op::Normalise(Normalise { input, width, norm, output, scale: 0.9 }));
}

fn sandwich(maker: &mut Maker) {
    maker.project(&[48], false, Epilogue::Store, PerLayer);
    normalise(maker, [PerLayer; 2], [48, 24]);
    maker.project(&[24], false, Epilogue::GateLayerInput(Activation::TanhGelu, 24), Inner);
    maker.add_back(Inner, 24, false);
    let back = maker.last_linear();
    (back.epilogue, back.output) = (Epilogue::Store, Branch);
    normalise(maker, [Branch, Hidden], [WIDTH; 2]);
    normalise(maker, [Hidden; 2], [WIDTH; 2]);
}

/// Four query heads on two of size 32. Gives the layer's ops.
fn attention(
    maker: &mut Maker,
    window: Option<usize>,
    form: Form,
) -> (&mut Linear, &mut RopeAndStore, &mut Attend) {
    let group = CacheGroup { layers: 1, kv_heads: 2, head_size: 32, window, form };
    maker.attention(Heads { query_heads: 4, group, qk_norm: true });
    match &mut maker.program.ops[..] {
        [.., Op::Linear(qkv), Op::RopeAndStore(store), Op::Attend(attend), _] => {
            (qkv, store, attend)
        }
        _ => unreachable!("attention is these four ops"),
    }
}

fn bent_attention(maker: &mut Maker) {
    let (gates, sinks) = (maker.tensor(128, WIDTH, 0.1), maker.vector(4, 1.0, 2.0));
    let (qkv, store, attend) = attention(maker, Some(270), Form::Keys);
    qkv.weights.push(gates);
    (store.rope, attend.softcap, attend.gated) = (None, Some(1.5), true);
    (attend.slopes, attend.sinks) = (Some(vec![0.5, 0.1, 0.01, 0.0]), Some(sinks));
}

fn shared_keys(maker: &mut Maker) {
    let norm = maker.norm(32);
    attention(maker, None, Form::Keys).1.value_norm = Some(norm);
    let (qkv, store, attend) = attention(maker, None, Form::Keys);
    qkv.weights.truncate(1);
    let cache = CacheLayer { group: 0, layer: 0 };
    (store.stores, store.cache, attend.cache) = (false, cache, cache);
    maker.program.groups.truncate(1);
    maker.program.ropes.iter_mut().for_each(|rope| rope.frequencies.truncate(6));
}

fn encoder(maker: &mut Maker) {
    attention(maker, None, Form::Scratch).1.rope = None;
    maker.program.ops.extend(maker.program.ops.clone());
}

fn wide_heads(maker: &mut Maker) {
    let group =
        CacheGroup { layers: 1, kv_heads: 1, head_size: 512, window: None, form: Form::Keys };
    maker.attention(Heads { query_heads: 2, group, qk_norm: true });
}

fn latent(maker: &mut Maker, [heads, plain, turned, rank, value_size]: [usize; 5]) {
    let (form, cache) = (Form::Latent { value_size: rank }, CacheLayer { group: 0, layer: 0 });
    maker.add_group(
        CacheGroup { layers: 1, kv_heads: 1, head_size: rank + turned, window: None, form },
        turned,
    );
    maker.project(&[rank + turned], false, Epilogue::Store, Branch);
    maker.project(&[heads * (plain + turned)], false, Epilogue::Store, Inner);
    let [keys, values] = [[rank, plain], [value_size, rank]]
        .map(|[rows, columns]| (0..heads).map(|_| maker.tensor(rows, columns, 0.15)).collect());
    let store = RopeAndStore {
        key_norm: Some(maker.norm(rank)),
        ..RopeAndStore::new(heads, Some(0), cache)
    };
    maker.program.ops.extend([
        Op::PerHead(PerHead { input: Inner, weights: keys, carried: turned, output: Qkv }),
        Op::RopeAndStore(store),
        Op::Attend(Attend::new(heads, 1.35 / (rank as f32).sqrt(), cache)),
        Op::PerHead(PerHead { input: Attended, weights: values, carried: 0, output: Inner }),
    ]);
    maker.add_back(Inner, heads * value_size, false);
}

fn recurrent(maker: &mut Maker, [head_size, value_size]: [usize; 2]) {
    let [key_heads, heads] = [2, 4];
    let width = 2 * key_heads * head_size + heads * value_size;
    let form = Form::State { value_size, history: 3 * width };
    maker.add_group(CacheGroup { layers: 2, kv_heads: heads, head_size, window: None, form }, 0);
    for layer in 0..2 {
        maker.project(&[width, heads * value_size, 2 * heads], false, Epilogue::Store, Qkv);
        let op = Recur {
            key_heads,
            tiled: layer == 1,
            taps: (0..4).map(|_| maker.vector(width, 0.0, 0.7)).collect(),
            decay_rates: vec![0.001, 0.03, 0.3, 3.0],
            decay_biases: maker.vector(heads, 0.0, 1.0),
            norm: Norm { epsilon: 1e-3, ..maker.norm(value_size) },
            cache: CacheLayer { group: 0, layer },
        };
        maker.program.ops.push(Op::Recur(op));
        maker.add_back(Attended, heads * value_size, false);
    }
}

/// `shared` says whether there is such an expert, and whether it has a gate.
fn experts(maker: &mut Maker, routing: &Routing, shared: Option<bool>) {
    let mut expert = |inner| {
        maker.project(&[inner; 2], true, Epilogue::Gate(Activation::Silu), Inner);
        maker.last_linear().norm = None;
        maker.add_back(Inner, inner, true);
        maker.last_linear().epilogue = Epilogue::Store;
        let ops = maker.program.ops.split_off(0);
        std::array::from_fn(|half| ops[half].linears()[0].clone())
    };
    let (routed, gates_shared) =
        (routing.scales.iter().map(|_| expert(64)).collect(), shared == Some(true));
    let shared = shared.map(|_| expert(160));
    // Rounding the router's input would choose other experts.
    (maker.element, maker.fp8_tile) = (Element::F32, None);
    maker.project(&[routing.scales.len() + 1], true, Epilogue::Store, Scores);
    let (norm, routing) = (maker.norm(maker.program.hidden_size), routing.clone());
    let op = Experts { norm, routing, routed, shared, gates_shared, output: Hidden };
    maker.program.ops.push(Op::Experts(op.into()));
}
