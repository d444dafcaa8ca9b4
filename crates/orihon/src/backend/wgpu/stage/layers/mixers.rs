//! The calls of the ops that look at other positions.

use super::THREADS;
use crate::backend::wgpu::attention::{self, Tensors};
use crate::backend::wgpu::call::{Bound, Call, NONE};
use crate::backend::wgpu::shader::Role;
use crate::backend::wgpu::stage::cache::{BLOCK_TOKENS, Shape};
use crate::backend::wgpu::stage::design::{Design, Held};
use crate::backend::wgpu::stage::inputs::{ENTRIES_AT, Layout};
use crate::backend::wgpu::stage::support::MAX_KEY_SIZE;
use crate::ops::attention::{DataType, Place, Variant, View};
use crate::ops::{Attend, Buffer, CacheGroup, CacheLayer, Form, Program, Recur, RopeAndStore};

fn floats(buffer: Held, strides: [usize; 4]) -> Bound<Held> {
    let view = View::dense(Place::Wgpu { buffer: 0 }, 0, DataType::F32, [0; 4]);
    Bound { view: View { strides: strides.map(|numbers| 4 * numbers), ..view }, buffer }
}

impl Design {
    fn shape(&self, cache: CacheLayer, program: &Program) -> Shape {
        Shape { group: program.groups[cache.group], element: self.setting.kv_type }
    }

    pub fn rope_and_store(&mut self, op: &RopeAndStore, program: &Program) {
        let shape = self.shape(op.cache, program);
        let CacheGroup { kv_heads, head_size, form, .. } = shape.group;
        let latent_size = if let Form::Latent { value_size } = form { value_size } else { 0 };
        let [keys, values] = shape.views();
        let cache = Bound {
            view: if latent_size > 0 { values } else { keys },
            buffer: Held::Cache(op.cache),
        };
        let mut call = Call::new("rope", &[include_str!("rope.wgsl")], 64)
            .constant("MAX_SIZE", MAX_KEY_SIZE)
            .constant("BLOCK_TOKENS", BLOCK_TOKENS)
            .numbers([
                ("size", head_size),
                ("latent_size", latent_size),
                ("query_heads", op.query_heads),
                ("kv_heads", kv_heads),
                ("stride", self.stride(Buffer::Qkv)),
                ("latent_stride", self.stride(Buffer::Branch)),
                ("row_words", self.layout.row_words()),
                ("slots_at", self.layout.slot_at(op.cache.group)),
                ("angles_at", op.rope.map_or(0, |rope| self.layout.angles_at(rope))),
                ("pairs", op.rope.map_or(0, |rope| program.ropes[rope].frequencies.len())),
            ])
            .bind([("qkv", Held::Rows(Buffer::Qkv)), ("latents", Held::Rows(Buffer::Branch))])
            .tensor("cache", Role::Written, Some(&cache));
        // Each norm is its epsilon, whether it is a layer norm, its weights and its biases.
        let mut norms = Vec::new();
        for (name, norm) in [
            ("query_norm", &op.query_norm),
            ("key_norm", &op.key_norm),
            ("value_norm", &op.value_norm),
        ] {
            call = call.numbers([(name, norm.as_ref().map_or(NONE as usize, |_| norms.len()))]);
            if let Some(norm) = norm {
                norms.extend([norm.epsilon, norm.bias.is_some().into()]);
                norms.extend(norm.weight.iter().chain(norm.bias.iter().flatten()));
            }
        }
        let norms = self.optional(Some(&norms[..]).filter(|norms| !norms.is_empty()));
        let heads = op.query_heads + if op.stores { kv_heads } else { 0 };
        let call = call.bind([("norms", norms), ("step_words", Held::Step)]);
        self.launch(call, move |load| [load.rows, heads, 1]);
    }

    pub fn attend(&mut self, op: &Attend, program: &Program) {
        let (shape, group) = (self.shape(op.cache, program), op.cache.group);
        let CacheGroup { kv_heads, head_size, .. } = shape.group;
        let variant = Variant {
            page_keys: BLOCK_TOKENS,
            scale: op.scale,
            softcap: op.softcap,
            invariant: self.setting.deterministic,
            ..shape.group.variant(DataType::F32, op.query_heads)
        };
        let (qkv, attended) = (self.operand(Buffer::Qkv), self.operand(Buffer::Attended));
        let [keys, values] =
            shape.views().map(|view| Bound { view, buffer: Held::Cache(op.cache) });
        let [slopes, sinks] = [&op.slopes, &op.sinks]
            .map(|own| own.as_ref().map(|numbers| floats(self.vector(numbers), [0, 0, 0, 1])));
        let tensors = Tensors {
            queries: floats(qkv.held, [0, qkv.stride, head_size, 1]),
            output: floats(attended.held, [0, attended.stride, variant.value_size, 1]),
            keys,
            values,
            log_sums: None,
            mask: None,
            slopes,
            sinks,
            seed: 0,
            plan: self.need(Held::Plan(group), 0),
            partials: self.need(Held::Partials, attention::partial_bytes(&variant) / 4),
            role: Role::Read,
        };
        for (list, call) in attention::calls(&variant, &tensors).into_iter().enumerate() {
            self.launch(call, move |load| load.attention[group][list]);
        }
        self.variants[group] = Some(variant);
        if op.gated {
            let gates = (op.query_heads + 2 * kv_heads) * head_size;
            self.columns([qkv, attended], [gates, 0], [1, op.query_heads * head_size], true);
        }
    }

    pub fn recur(&mut self, op: &Recur, program: &Program) {
        let shape = self.shape(op.cache, program);
        let (heads, key_size, value_size) =
            (shape.group.kv_heads, shape.group.head_size, shape.group.value_size());
        let width = op.taps[0].len();
        let call = |name, file, threads| {
            Call::new(name, &[include_str!("states.wgsl"), file], threads)
                .numbers([("entries_at", ENTRIES_AT), ("entry_words", self.layout.entry_words())])
                .numbers([("state_in_entry", Layout::state_in_entry(op.cache.group))])
                .numbers([("block_numbers", shape.layer_bytes() / 4), ("width", width)])
                .numbers([("stride", self.stride(Buffer::Qkv))])
                .bind([("step_words", Held::Step), ("states", Held::Cache(op.cache))])
                .bind([("qkv", Held::Rows(Buffer::Qkv))])
        };
        let convolve = call("convolve", include_str!("convolve.wgsl"), THREADS)
            .constant("KEPT", op.taps.len() - 1)
            .numbers([("history_at", heads * key_size * value_size)]);
        let recur =
            call("recur", include_str!("recur.wgsl"), value_size.max(32).next_power_of_two())
                .constant("KEY_QUADS", key_size / 4)
                .numbers([
                    ("heads", heads),
                    ("key_heads", op.key_heads),
                    ("value_size", value_size),
                ])
                .numbers([
                    ("tiled", op.tiled.into()),
                    ("output_stride", self.stride(Buffer::Attended)),
                ])
                .float("epsilon", op.norm.epsilon)
                .bind([("output", Held::Rows(Buffer::Attended))]);
        let convolve = convolve.bind([("taps", self.vector(&op.taps.concat()))]);
        self.launch(convolve, move |load| [load.entries, width.div_ceil(THREADS), 1]);
        let constants = [&op.decay_rates[..], &op.decay_biases, &op.norm.weight].concat();
        let recur = recur.bind([("constants", self.vector(&constants))]);
        self.launch(recur, move |load| [load.entries, heads, 1]);
    }
}
