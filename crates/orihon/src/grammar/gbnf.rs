//! Translates llama.cpp's GBNF into Lark.
//!
//! A rule that reaches no cycle becomes a terminal. As a rule it would cost a step of the parser for
//! each character of each token.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use crate::error::require;
use crate::{Error, Result};

enum Word {
    Name(String),
    Defines,
    /// Already in Lark's syntax.
    Other(String),
}

type Text<'a> = Peekable<Chars<'a>>;

pub fn is_gbnf(grammar: &str) -> bool {
    let defines_root = |line: &str| {
        line.trim_start()
            .strip_prefix("root")
            .is_some_and(|rest| rest.trim_start().starts_with("::="))
    };
    grammar.lines().any(defines_root)
}

pub fn to_lark(grammar: &str) -> Result<String> {
    let mut rules: Vec<(String, Vec<Word>)> = Vec::new();
    let mut words = words(grammar)?.into_iter().peekable();
    while let Some(word) = words.next() {
        match (word, words.next_if(|next| matches!(next, Word::Defines)), rules.last_mut()) {
            (Word::Name(name), Some(_), _) => rules.push((name, Vec::new())),
            (word @ (Word::Name(_) | Word::Other(_)), None, Some((_, body))) => body.push(word),
            _ => return Err(fault("a rule has to start with a name and ::=")),
        }
    }
    let numbers: HashMap<_, _> =
        rules.iter().enumerate().map(|(n, (name, _))| (&**name, n)).collect();
    let number = |name: &str| {
        numbers.get(name).copied().ok_or_else(|| fault(&format!("there is no rule {name}")))
    };
    let (mut users, mut pending) = (vec![Vec::new(); rules.len()], vec![0; rules.len()]);
    for (user, (_, body)) in rules.iter().enumerate() {
        for word in body {
            if let Word::Name(name) = word {
                users[number(name)?].push(user);
                pending[user] += 1;
            }
        }
    }
    let mut terminals = Vec::from_iter((0..rules.len()).filter(|&rule| pending[rule] == 0));
    while let Some(terminal) = terminals.pop() {
        for &user in &users[terminal] {
            pending[user] -= 1;
            terminals.extend((pending[user] == 0).then_some(user));
        }
    }
    let name = |rule: usize| format!("{}{rule}", if pending[rule] == 0 { "T" } else { "r" });
    let mut lark = format!("start: {}\n", name(number("root")?));
    for (rule, (_, body)) in rules.iter().enumerate() {
        lark += &(name(rule) + ":");
        let mut is_empty = true;
        for word in body {
            let text = match word {
                Word::Name(other) => &name(number(other)?),
                Word::Other(text) => text,
                Word::Defines => "",
            };
            lark += if is_empty && (text == "|" || text == ")") { " \"\" " } else { " " };
            lark += text;
            is_empty = text == "|" || text == "(";
        }
        lark += if is_empty { " \"\"\n" } else { "\n" };
    }
    Ok(lark)
}

fn fault(problem: &str) -> Error {
    Error::invalid(format!("the GBNF grammar is not valid: {problem}"))
}

fn words(grammar: &str) -> Result<Vec<Word>> {
    let (mut text, mut words) = (grammar.chars().peekable(), Vec::new());
    let in_name = |c: &char| c.is_ascii_alphanumeric() || "-_".contains(*c);
    while let Some(first) = text.next() {
        words.push(match first {
            '#' => {
                text.find(|&c| c == '\n');
                continue;
            }
            _ if first.is_whitespace() => continue,
            ':' if text.next() == Some(':') && text.next() == Some('=') => Word::Defines,
            '"' => Word::Other(string(&mut text)?),
            '[' => Word::Other(class(&mut text)?),
            '.' => Word::Other("/(?s:.)/".into()),
            '{' => {
                let range = String::from_iter(text.by_ref().take_while(|&c| c != '}'));
                let is_range = range.chars().all(|c| c.is_ascii_digit() || ", ".contains(c));
                require!(is_range, "the GBNF grammar is not valid: {{{range}}} is no count");
                Word::Other(format!("{{{range}}}"))
            }
            '(' | ')' | '|' | '*' | '+' | '?' => Word::Other(first.into()),
            _ if in_name(&first) => Word::Name(
                [first].into_iter().chain(std::iter::from_fn(|| text.next_if(in_name))).collect(),
            ),
            _ => return Err(fault(&format!("{first:?} is out of place"))),
        });
    }
    Ok(words)
}

fn string(text: &mut Text) -> Result<String> {
    let mut string = String::new();
    while text.next_if_eq(&'"').is_none() {
        string.push(character(text)?);
    }
    Ok(super::lark::quoted(&string))
}

fn class(text: &mut Text) -> Result<String> {
    let mut class = String::from_iter(text.next_if_eq(&'^'));
    let code = |character: char| format!("\\x{{{:x}}}", u32::from(character));
    while text.next_if_eq(&']').is_none() {
        class += &code(character(text)?);
        if text.next_if_eq(&'-').is_some() {
            class += &if text.peek() == Some(&']') {
                code('-')
            } else {
                format!("-{}", code(character(text)?))
            };
        }
    }
    Ok(format!("/[{class}]/"))
}

fn character(text: &mut Text) -> Result<char> {
    let mut next = || text.next().ok_or_else(|| fault("a string or a class is not closed"));
    let first = next()?;
    let digits = match (first == '\\').then(&mut next).transpose()? {
        None => return Ok(first),
        Some('n') => return Ok('\n'),
        Some('r') => return Ok('\r'),
        Some('t') => return Ok('\t'),
        Some('x') => 2,
        Some('u') => 4,
        Some('U') => 8,
        Some(other) => return Ok(other),
    };
    let digits = String::from_iter(text.take(digits));
    let character = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
    character.ok_or_else(|| fault(&format!("{digits:?} is no character's code")))
}
