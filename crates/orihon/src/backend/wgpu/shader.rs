//! Puts a shader's text together.
//!
//! The files are WGSL with three conveniences:
//!
//! - Each `var<storage>` at the start of a line is a binding, which is numbered here.
//! - `unroll i in COUNT {` repeats its block with `i` as a constant, so that arrays stay in
//!   registers whatever the driver's compiler would do. `COUNT` is a number or a given constant.
//! - `args`, the constants and the tensors are declared from what a [`Call`](super::call::Call) has.

use std::fmt::Write;

use crate::ops::attention::DataType;

const COMMON: &str = include_str!("wgsl/common.wgsl");
const NUMBERS: &str = include_str!("wgsl/numbers.wgsl");
const PLAIN_THREADS: &str = include_str!("wgsl/threads.wgsl");
const SUBGROUPS: &str = include_str!("wgsl/subgroups.wgsl");
const PLACES: &str = include_str!("wgsl/places.wgsl");
const READER: &str = include_str!("wgsl/reader.wgsl");
const WRITER: &str = include_str!("wgsl/writer.wgsl");

/// All that a pipeline depends on.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Shader {
    pub name: &'static str,
    /// Any directives are in the first.
    pub files: Vec<&'static str>,
    pub constants: Vec<(&'static str, Constant)>,
    /// The fields of `args`, each with its type.
    pub fields: Vec<(String, &'static str)>,
    pub tensors: Vec<TensorSlot>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Constant {
    Count(usize),
    Flag(bool),
}

/// Numbers of any type and strides. `wgsl/places.wgsl` and the reader or writer give its functions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TensorSlot {
    pub name: &'static str,
    /// `None` if there is no such tensor.
    pub data_type: Option<DataType>,
    pub role: Role,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Read,
    /// Read, from a buffer of which the call may write another part.
    ReadBesideWriter,
    Written,
}

pub struct Text {
    pub wgsl: String,
    /// Those after `args`, each with whether it is only read.
    pub bindings: Vec<(String, bool)>,
}

impl Shader {
    pub fn text(&self, subgroups: bool) -> Text {
        let mut source = self.files.concat();
        source.extend([COMMON, NUMBERS, if subgroups { SUBGROUPS } else { PLAIN_THREADS }]);
        source.extend(self.tensors.iter().map(TensorSlot::text));
        let mut text = Text { wgsl: String::new(), bindings: Vec::new() };
        self.expand(&Vec::from_iter(source.lines()), &mut text);
        for (name, constant) in &self.constants {
            _ = match constant {
                Constant::Count(count) => writeln!(text.wgsl, "const {name} = {count}u;"),
                Constant::Flag(flag) => writeln!(text.wgsl, "const {name} = {flag};"),
            };
        }
        let fields = self.fields.iter().map(|(name, kind)| format!("{name}: {kind},\n"));
        _ = writeln!(text.wgsl, "struct Arguments {{\n{}}}", String::from_iter(fields));
        text.wgsl += "@group(0) @binding(0) var<uniform> args: Arguments;\n";
        text
    }

    fn expand(&self, mut lines: &[&str], text: &mut Text) {
        while let [line, rest @ ..] = lines {
            let (words, code) = (Vec::from_iter(line.split_whitespace()), line.trim_start());
            lines = rest;
            match words[..] {
                ["unroll", name, "in", count, "{"] => {
                    let closing = format!("{}}}", &line[..line.len() - code.len()]);
                    let end = rest.iter().position(|line| *line == closing).expect("it is closed");
                    for index in 0..self.count(count) {
                        _ = writeln!(text.wgsl, "{{ const {name} = {index}u;");
                        self.expand(&rest[..end], text);
                        text.wgsl += "}\n";
                    }
                    lines = &rest[end + 1..];
                }
                ["var<storage,", access, name, ..] => {
                    text.bindings.push((name.trim_end_matches(':').into(), access == "read>"));
                    _ = writeln!(text.wgsl, "@group(0) @binding({}) {line}", text.bindings.len());
                }
                _ => _ = writeln!(text.wgsl, "{line}"),
            }
        }
    }

    fn count(&self, word: &str) -> usize {
        match self.constants.iter().find(|(name, _)| *name == word) {
            Some((_, Constant::Count(count))) => *count,
            _ => word.parse().expect("a count is a constant or a number"),
        }
    }
}

impl TensorSlot {
    fn text(&self) -> String {
        let (functions, word) = match self.role {
            Role::Written => (WRITER, "atomic<u32>"),
            _ => (READER, "u32"),
        };
        let words = match (self.data_type, self.role) {
            // Code that is never reached still has to compile.
            (None, _) => format!("var<workgroup> $: array<{word}, 4>;"),
            (_, Role::Read) => format!("var<storage, read> $: array<{word}>;"),
            _ => format!("var<storage, read_write> $: array<{word}>;"),
        };
        let (given, data_type) =
            (self.data_type.is_some(), self.data_type.unwrap_or(DataType::F32));
        let (kind, bits) = (type_number(data_type), 8 * data_type.bytes());
        let constants =
            format!("const $_GIVEN = {given}; const $_TYPE = {kind}u; const $_BITS = {bits}u;");
        format!("{words}\n{constants}\n{PLACES}{functions}").replace('$', self.name)
    }
}

/// As in `wgsl/numbers.wgsl`.
pub fn type_number(data_type: DataType) -> usize {
    match data_type {
        DataType::F32 => 0,
        DataType::F16 => 1,
        DataType::Bf16 => 2,
        DataType::Fp8 => 3,
        DataType::Bool => 4,
    }
}
