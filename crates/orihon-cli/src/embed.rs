//! `orihon embed`: a vector for each text.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use orihon::internal::MAX_TEXT_BYTES;
use orihon::{ErrorKind, Model, Texts};

use crate::options::{LoadOptions, MODEL_HELP};
use crate::terminal::print;

/// The most lines that are embedded together.
const BATCH_LINES: usize = 1024;
/// With room for a byte order mark and a line break.
const MAX_LINE_BYTES: u64 = MAX_TEXT_BYTES as u64 + 8;

#[derive(Args)]
pub struct Embed {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Without any, each line of stdin is one
    #[arg(value_name = "TEXT")]
    texts: Vec<String>,
    /// Cut the end off a text that is too long for the model, instead of refusing it
    #[arg(long)]
    truncate: bool,
    /// Keep this many leading values of each vector
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,
    #[command(flatten)]
    options: LoadOptions,
}

impl Embed {
    pub fn execute(self) -> Result<()> {
        let has_input = !self.texts.is_empty() || !io::stdin().is_terminal();
        ensure!(has_input, "give some texts, or pipe them in, one on each line");
        let model = self.options.load(&self.model)?;
        // So that a wrong model or option is reported before any line arrives.
        self.print_vectors(&model, &self.texts)?;
        if !self.texts.is_empty() {
            return Ok(());
        }
        let (mut input, mut done) = (BufReader::with_capacity(1 << 20, io::stdin()), 0);
        loop {
            let lines = read_lines(&mut input, done)?;
            if lines.is_empty() {
                return Ok(());
            }
            if let Ok(vectors) = model.embed(&self.request(&lines)) {
                print_all(vectors)?;
                done += lines.len();
                continue;
            }
            // One by one, so that the lines before the bad one are printed, and it has its number.
            for line in lines {
                done += 1;
                self.print_vectors(&model, &[line]).with_context(|| format!("line {done}"))?;
            }
        }
    }

    fn request(&self, texts: &[String]) -> Texts {
        let texts = self.dimensions.into_iter().fold(Texts::new(texts), Texts::dimensions);
        if self.truncate { texts.truncate(usize::MAX) } else { texts }
    }

    fn print_vectors(&self, model: &Model, texts: &[String]) -> Result<()> {
        print_all(model.embed(&self.request(texts)).map_err(|error| match error.kind() {
            ErrorKind::ContextLength => anyhow!("{error}; --truncate cuts it to fit"),
            _ => error.into(),
        })?)
    }
}

fn print_all(mut vectors: impl Iterator<Item = orihon::Result<Vec<f32>>>) -> Result<()> {
    vectors.try_for_each(|vector| print(serde_json::to_string(&vector?)? + "\n"))
}

/// A line that cannot be read waits until those before it have been answered.
fn has_sound_line(buffer: &[u8]) -> bool {
    let end = buffer.iter().position(|&byte| byte == b'\n');
    end.is_some_and(|end| str::from_utf8(&buffer[..end]).is_ok())
}

/// Waits only for the first, so that a program can ask one at a time. `done` lines came before.
fn read_lines(input: &mut BufReader<impl Read>, done: usize) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    while lines.is_empty() || (lines.len() < BATCH_LINES && has_sound_line(input.buffer())) {
        let (mut line, number) = (Vec::new(), done + lines.len() + 1);
        let unreadable = || format!("cannot read line {number} of stdin");
        let read = input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        let bytes = read.with_context(unreadable)? as u64;
        if bytes == 0 {
            break;
        }
        ensure!(bytes < MAX_LINE_BYTES, "line {number} has more than {MAX_TEXT_BYTES} bytes");
        let line = String::from_utf8(line).with_context(unreadable)?;
        let line = line.strip_prefix('\u{feff}').filter(|_| number == 1).unwrap_or(&line);
        lines.push(line.trim_end_matches(['\n', '\r']).into());
    }
    Ok(lines)
}
