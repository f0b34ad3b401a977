//! YAML as a tree that knows its lines, and a way to read it that leaves no key unaccounted for.

use std::path::Path;

use anyhow::{Context, Result};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess};
use serde_saphyr::Spanned;

use super::{Secrets, closest};
use crate::fault;

enum Raw {
    Null,
    Text(String),
    /// Its text is taken from the file, since a key such as `007` is not the number 7.
    Number(String),
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

struct RawVisitor;

impl<'de> de::Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("YAML")
    }

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Raw, E> {
        Ok(Raw::Text(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Raw, E> {
        Ok(Raw::Number(value.to_string()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Raw, E> {
        Ok(Raw::Number(value.to_string()))
    }

    fn visit_i128<E>(self, value: i128) -> Result<Raw, E> {
        Ok(Raw::Number(value.to_string()))
    }

    fn visit_u128<E>(self, value: u128) -> Result<Raw, E> {
        Ok(Raw::Number(value.to_string()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Raw, E> {
        Ok(Raw::Number(value.to_string()))
    }

    fn visit_str<E>(self, value: &str) -> Result<Raw, E> {
        Ok(Raw::Text(value.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| members.next_entry().transpose()).collect::<Result<_, _>>().map(Raw::Map)
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Raw, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

pub struct Document {
    file: String,
    text: String,
    root: Spanned<Raw>,
}

impl Document {
    pub fn read(path: &Path) -> Result<Document> {
        Document::parse(path.display().to_string(), super::read_text(path)?)
    }

    pub fn parse(file: String, text: String) -> Result<Document> {
        let mut options = serde_saphyr::Options::default();
        // A snippet of the file might show a secret.
        (options.with_snippet, options.strict_booleans) = (false, true);
        let root = serde_saphyr::from_str_with_options(&text, options).map_err(|error| {
            let line = error.location().map_or(1, |at| at.line());
            fault!(Input, "{file}:{line}: this is not valid YAML: {error}")
        })?;
        Ok(Document { file, text, root })
    }

    pub fn root<'a>(&'a self, secrets: &'a Secrets) -> Node<'a> {
        Node { document: self, secrets, key: "the config", line: 1, raw: &self.root }
    }
}

/// A value, with the key that it stands under.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    document: &'a Document,
    secrets: &'a Secrets,
    pub key: &'a str,
    line: u64,
    raw: &'a Spanned<Raw>,
}

impl<'a> Node<'a> {
    /// `file:line`
    pub fn place(&self) -> String {
        format!("{}:{}", self.document.file, self.line)
    }

    fn expected(&self, what: &str) -> anyhow::Error {
        fault!(Input, "{}: {} takes {what}", self.place(), self.key)
    }

    /// Any scalar, with its secrets filled in.
    pub fn text(&self) -> Result<String> {
        match &self.raw.value {
            Raw::Text(text) => self.secrets.expand(text).with_context(|| self.place()),
            Raw::Number(parsed) => {
                let span = self.raw.defined.span();
                let range = span.byte_offset().zip(span.byte_len()).map(|(at, len)| at as usize..(at + len) as usize);
                Ok(range.and_then(|range| self.document.text.get(range)).unwrap_or(parsed).to_owned())
            }
            _ => Err(self.expected("one value")),
        }
    }

    /// What goes with the value among `choices`, in any letter case.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let (text, names) = (self.text()?, choices.iter().map(|(name, _)| *name));
        choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text)).map(|(_, chosen)| *chosen).ok_or_else(|| {
            let all = names.clone().collect::<Vec<_>>().join(", ");
            let hint =
                closest(&text, names).map_or(format!("use one of: {all}"), |meant| format!("did you mean {meant}?"));
            fault!(Input, "{}: {}: {text} is not supported", self.place(), self.key; "{hint}")
        })
    }

    pub fn boolean(&self) -> Result<bool> {
        self.choice(&[("true", true), ("false", false)])
    }

    pub fn is_list(&self) -> bool {
        matches!(self.raw.value, Raw::List(_))
    }

    pub fn list(&self) -> Result<Vec<Node<'a>>> {
        let Raw::List(items) = &self.raw.value else { return Err(self.expected("a list")) };
        Ok(items.iter().map(|raw| Node { line: raw.referenced.line(), raw, ..*self }).collect())
    }

    pub fn section(&self) -> Result<Section<'a>> {
        let Raw::Map(members) = &self.raw.value else { return Err(self.expected("keys and values")) };
        let node =
            |(key, raw): &'a (Spanned<String>, _)| Node { key: &key.value, line: key.referenced.line(), raw, ..*self };
        let given = members.iter().filter(|(_, raw)| !matches!(raw.value, Raw::Null));
        Ok(Section { own: *self, left: given.map(node).collect(), known: Vec::new() })
    }
}

/// A mapping whose keys are taken one by one. A key with no value counts as absent.
pub struct Section<'a> {
    own: Node<'a>,
    left: Vec<Node<'a>>,
    known: Vec<&'a str>,
}

impl<'a> Section<'a> {
    pub fn place(&self) -> String {
        self.own.place()
    }

    pub fn take(&mut self, key: &'a str) -> Option<Node<'a>> {
        self.known.push(key);
        self.left.iter().position(|node| node.key == key).map(|at| self.left.remove(at))
    }

    pub fn require(&mut self, key: &'a str) -> Result<Node<'a>> {
        self.take(key).ok_or_else(|| {
            let slip = closest(key, self.left.iter().map(|node| node.key));
            match self.left.iter().find(|node| Some(node.key) == slip) {
                Some(node) => {
                    fault!(Input, "{}: the key {:?} is unknown", node.place(), node.key; "did you mean {key}?")
                }
                None => fault!(Input, "{}: {key} is missing from {}", self.place(), self.own.key),
            }
        })
    }

    pub fn text(&mut self, key: &'a str) -> Result<Option<String>> {
        self.take(key).map(|node| node.text()).transpose()
    }

    pub fn choice<T: Copy>(&mut self, key: &'a str, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.take(key).map(|node| node.choice(choices)).transpose()
    }

    pub fn boolean(&mut self, key: &'a str) -> Result<Option<bool>> {
        self.take(key).map(|node| node.boolean()).transpose()
    }

    /// The items of a list, which has none if it is absent.
    pub fn list(&mut self, key: &'a str) -> Result<Vec<Node<'a>>> {
        self.take(key).map_or(Ok(Vec::new()), |node| node.list())
    }

    /// A mapping, which is empty if it is absent.
    pub fn section(&mut self, key: &'a str) -> Result<Section<'a>> {
        let empty = Section { own: Node { key, ..self.own }, left: Vec::new(), known: Vec::new() };
        self.take(key).map_or(Ok(empty), |node| node.section())
    }

    /// Passes over keys that change nothing that is stored. One that ends in `*` is a prefix.
    pub fn ignore(&mut self, keys: &[&'a str]) {
        self.known.extend(keys);
        let matches = |own: &str, key: &str| key.strip_suffix('*').map_or(own == key, |prefix| own.starts_with(prefix));
        self.left.retain(|node| !keys.iter().any(|key| matches(node.key, key)));
    }

    /// Refuses keys that would change what is stored, and that nothing here acts on.
    pub fn refuse(&mut self, keys: &[&'a str]) -> Result<()> {
        match keys.iter().filter_map(|key| self.take(key)).min_by_key(|node| node.line) {
            Some(node) => Err(fault!(Input, "{}: {} is not supported", node.place(), node.key; "remove it")),
            None => Ok(()),
        }
    }

    /// The keys that have not been taken.
    pub fn rest(self) -> Vec<Node<'a>> {
        self.left
    }

    /// Refuses any key that has not been taken.
    pub fn finish(self) -> Result<()> {
        let Some(node) = self.left.first() else { return Ok(()) };
        let hint =
            closest(node.key, self.known).map_or("remove it".to_owned(), |meant| format!("did you mean {meant}?"));
        Err(fault!(Input, "{}: the key {:?} is unknown in {}", node.place(), node.key, self.own.key; "{hint}"))
    }
}
