mod config;
mod families;
mod gguf;
mod quantised;
mod slices;
mod tensors;

use super::*;
use crate::checkpoint::scratch::{Scratch, open};
use crate::ops::{Buffer, CacheGroup, Form, Linear, Op};
use crate::testing::fixture;

fn load(scratch: &Scratch) -> Result<Architecture> {
    build(&scratch.open()?)
}

fn program(scratch: &Scratch) -> Program {
    load(scratch).unwrap().program
}

fn linears(program: &Program) -> impl Iterator<Item = &Linear> {
    program
        .ops
        .iter()
        .filter_map(|op| if let Op::Linear(linear) = op { Some(linear) } else { None })
}

fn is_tied(program: &Program) -> bool {
    std::sync::Arc::ptr_eq(program.embedding().unwrap(), &program.head().unwrap().weight)
}

#[test]
fn each_fixture_has_the_features_of_its_family() {
    // The family, key heads, head size, window, whether it is tied, and the length of the qkv bias.
    for (name, family, kv_heads, head_size, window, tied, bias) in [
        ("llama", "llama", 2, 32, None, false, None),
        ("llama_legacy", "llama", 1, 64, None, true, None),
        ("mistral", "mistral", 2, 32, Some(19), false, None),
        ("qwen2", "qwen2", 1, 64, None, false, Some(256)),
        ("qwen3", "qwen3", 2, 128, None, true, None),
    ] {
        let model = build(&open(fixture(name)).unwrap()).unwrap();
        let program = &model.program;
        assert_eq!((model.family, model.context, is_tied(program)), (family, 2048, tied));
        assert_eq!(
            program.groups,
            [CacheGroup { layers: 2, kv_heads, head_size, window, form: Form::Keys }]
        );
        assert_eq!(linears(program).next().unwrap().bias.as_ref().map(Vec::len), bias);
        assert_eq!(program.head().unwrap().vocabulary, 403);
    }
}

#[test]
fn a_layer_is_six_ops_over_its_own_tensors() {
    let scratch = Scratch::of("qwen3");
    let program = program(&scratch);
    let mut weights = scratch.open().unwrap().weights().unwrap();
    let mut vector = |name: &str, length| {
        weights.vector(&format!("model.layers.1.{name}.weight"), length).unwrap()
    };
    let [Op::Linear(qkv), Op::RopeAndStore(store), Op::Attend(attend), _, Op::Linear(gated), _, _] =
        &program.ops[7..]
    else {
        panic!("{:?}", program.ops);
    };
    assert_eq!(qkv.norm.as_ref().unwrap().weight, vector("input_layernorm", 64));
    assert_eq!(gated.norm.as_ref().unwrap().weight, vector("post_attention_layernorm", 64));
    assert_eq!(store.query_norm.as_ref().unwrap().weight, vector("self_attn.q_norm", 128));
    assert_eq!(store.key_norm.as_ref().unwrap().weight, vector("self_attn.k_norm", 128));
    assert_eq!((store.cache, store.cache.layer), (attend.cache, 1));
    assert_eq!((attend.query_heads, attend.scale), (4, 0.088_388_346));
    assert_eq!(program.width(Buffer::Qkv), (4 + 2 + 2) * 128);

    let products =
        linears(&program).skip(4).map(|Linear { input, weights, epilogue, output, .. }| {
            let names: Vec<_> = weights.iter().map(|w| w.name.split('.').nth(4).unwrap()).collect();
            format!("{input:?} {} {epilogue:?} {output:?}", names.join("+"))
        });
    let expected = [
        "Hidden q_proj+k_proj+v_proj Store Qkv",
        "Attended o_proj Add Hidden",
        "Hidden gate_proj+up_proj Gate(Silu) Inner",
        "Inner down_proj Add Hidden",
    ];
    assert_eq!(products.collect::<Vec<_>>(), expected);
}

#[test]
fn random_shapes_have_the_sizes_of_the_real_models() {
    for (shape, parameters) in [
        ("llama-3-8b", 8_030_261_248),
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.2-1b", 1_235_814_400),
        ("qwen3-0.6b", 596_049_920),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("qwen3.5-9b", 8_953_803_264),
        ("smollm2-135m", 134_515_008),
        ("smollm2-360m", 361_821_120),
        ("tiny", 426_624),
    ] {
        let program = build(&open(format!("random:{shape}")).unwrap()).unwrap().program;
        let norms = program.ops.iter().flat_map(|op| match op {
            Op::Linear(linear) => [linear.norm.as_ref(), None],
            Op::RopeAndStore(op) => [op.query_norm.as_ref(), op.key_norm.as_ref()],
            Op::Head(head) => [Some(&head.norm), None],
            Op::Recur(op) => [Some(&op.norm), None],
            _ => [None, None],
        });
        let of_mixers = program.ops.iter().map(|op| match op {
            Op::Recur(op) => op.taps.concat().len() + 2 * op.decay_rates.len(),
            _ => 0,
        });
        let vectors: usize = norms.flatten().map(|norm| norm.weight.len()).chain(of_mixers).sum();
        let values: usize = program.matrices().map(|matrix| matrix.rows * matrix.columns).sum();
        assert_eq!(values + vectors, parameters, "{shape}");
    }
}
