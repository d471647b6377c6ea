//! The file as a tree that remembers where each value was written.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use serde::de::{DeserializeOwned, IntoDeserializer};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::text::FromText;
use super::{Error, error_help, expand};

const MAX_BYTES: usize = 1 << 20;
/// The position of a value that no line holds.
const NOWHERE: Range<usize> = 0..0;

pub struct ConfigDocument<'a> {
    file: Option<&'a Path>,
    text: &'a str,
    /// As written: variables are expanded in a copy.
    root: DeTable<'a>,
    /// The values that variables gave, by the position of their string. No message may repeat them.
    secrets: Vec<(usize, String)>,
}

/// Without a file, the text is empty.
pub fn read(file: Option<&Path>) -> Result<String, Error> {
    let Some(file) = file else { return Ok(String::new()) };
    let fail = |message: &str| Error::at(file.display(), message);
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|open| open.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| fail(&format!("cannot be read: {error}")))?;
    if bytes.len() > MAX_BYTES {
        return Err(fail("the file is larger than the limit of 1 MiB; is it the configuration?"));
    }
    String::from_utf8(bytes).map_err(|_| fail("the file is not UTF-8; save it with that encoding"))
}

impl<'a> ConfigDocument<'a> {
    pub fn parse(file: Option<&'a Path>, text: &'a str) -> Result<ConfigDocument<'a>, Error> {
        let text = text.trim_start_matches('\u{feff}');
        let mut document = ConfigDocument { file, text, root: DeTable::new(), secrets: Vec::new() };
        match DeTable::parse(text) {
            Ok(root) => document.root = root.into_inner(),
            Err(error) => {
                let offset = error.span().map(|span| span.start);
                return Err(
                    document.error_at(offset, &error_help::for_invalid_toml(error.message(), document.line(offset)))
                );
            }
        }
        Ok(document)
    }

    /// What relative paths start from.
    pub fn directory(&self) -> &'a Path {
        self.file.and_then(Path::parent).unwrap_or(Path::new(""))
    }

    pub fn has(&self, table: &str) -> bool {
        self.root.contains_key(table)
    }

    /// Forgets everything outside one table.
    pub fn descend(&mut self, table: &str) {
        self.root = self.root.get(table).and_then(|value| value.get_ref().as_table()).cloned().unwrap_or_default();
    }

    /// Puts a flag's value, which must read as a `T`, in place of the file's.
    pub fn set<T: FromText>(&mut self, key: &'static str, flag: &str, value: Option<&str>) -> Result<(), Error> {
        let Some(value) = value else { return Ok(()) };
        super::flag::<T>(flag, value)?;
        insert(&mut self.root, key, DeValue::String(expand::escape(value).into()));
        Ok(())
    }

    pub fn deserialize<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let mut root = Spanned::new(NOWHERE, DeValue::Table(self.root.clone()));
        self.expand(&mut root)?;
        T::deserialize(root.into_deserializer()).map_err(|error| {
            let offset = error.span().filter(|span| *span != NOWHERE).map(|span| span.start);
            self.error_at(offset, &error_help::for_invalid_settings(error.message(), self.line(offset)))
        })
    }

    fn expand(&mut self, value: &mut Spanned<DeValue>) -> Result<(), Error> {
        let offset = value.span().start;
        match value.get_mut() {
            DeValue::String(text) => {
                let mut variable =
                    |name: &str| std::env::var(name).ok().inspect(|secret| self.secrets.push((offset, secret.clone())));
                let expanded = expand::variables(text, &mut variable);
                *text = expanded.map_err(|message| self.error_at(Some(offset), &message))?.into();
                Ok(())
            }
            DeValue::Array(items) => items.iter_mut().try_for_each(|item| self.expand(item)),
            DeValue::Table(table) => table.iter_mut().try_for_each(|(_, item)| self.expand(item)),
            _ => Ok(()),
        }
    }

    /// An error at a key such as `route.0.gate.id`, or at the nearest thing around it that the file has.
    pub fn error(&self, key: &str, message: &str) -> Error {
        let mut steps = key.split('.');
        let first = steps.next().and_then(|name| self.root.get(name));
        let values = std::iter::successors(first, |value| {
            let step = steps.next()?;
            step.parse().map_or_else(|_| value.get_ref().get(step), |index: usize| value.get_ref().get(index))
        });
        self.error_at(values.last().map(Spanned::span).filter(|span| *span != NOWHERE).map(|span| span.start), message)
    }

    fn error_at(&self, offset: Option<usize>, message: &str) -> Error {
        let file = self.file.unwrap_or(Path::new("configuration")).display();
        let Some(offset) = offset else { return Error::at(file, message) };
        let secrets = self.secrets.iter().filter(|(at, _)| *at == offset);
        let message = secrets.fold(message.to_owned(), |message, (_, secret)| expand::conceal(&message, secret));
        Error::on_line(file, self.line_index(offset) + 1, self.line(Some(offset)), &message)
    }

    fn line_index(&self, offset: usize) -> usize {
        self.text.trim_end().bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn line(&self, offset: Option<usize>) -> &'a str {
        offset.and_then(|offset| self.text.lines().nth(self.line_index(offset))).unwrap_or_default()
    }
}

fn insert<'a>(table: &mut DeTable<'a>, key: &'static str, value: DeValue<'a>) {
    let name = |name: &'static str| Spanned::new(NOWHERE, name.into());
    let Some((outer, rest)) = key.split_once('.') else {
        table.insert(name(key), Spanned::new(NOWHERE, value));
        return;
    };
    let inner = table.entry(name(outer)).or_insert(Spanned::new(NOWHERE, DeValue::Table(DeTable::new())));
    // Anything but a table is the file's mistake, and is reported as such.
    if let DeValue::Table(inner) = inner.get_mut() {
        insert(inner, rest, value);
    }
}
