//! Reads a key's value through `FromText`, alone or as an `Option` or a list.
//!
//! Integers and booleans are read as their text, so that `workers = "${WORKERS}"` works too.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Unexpected, Visitor};

pub trait FromText: Sized {
    /// Completes "this value must be".
    const EXPECTED: &str;

    /// The error gives the cause and a fix, and repeats the text only between backticks.
    fn from_text(text: &str) -> Result<Self, String>;

    /// An unquoted `1.10` has lost its spelling, so it cannot stand for text.
    fn from_float(_: f64) -> Option<Self> {
        None
    }

    fn mismatch(text: &str) -> String {
        format!("`{text}` is not {}", Self::EXPECTED)
    }
}

pub trait KeyValue: Sized {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
}

impl<T: FromText> KeyValue for T {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_any(One(PhantomData))
    }
}

impl<T: KeyValue> KeyValue for Option<T> {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
        T::read(deserializer).map(Some)
    }
}

impl<T: FromText> KeyValue for Vec<T> {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
        deserializer.deserialize_any(Many { allows_one: false, member: PhantomData })
    }
}

/// A list, or its one member without the brackets.
pub fn one_or_many<'de, D: Deserializer<'de>, T: FromText>(deserializer: D) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_any(Many { allows_one: true, member: PhantomData })
}

/// A member of a list or a table.
#[derive(PartialEq, Eq, Hash)]
pub struct Member<T>(pub T);

impl<'de, T: FromText> Deserialize<'de> for Member<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Member<T>, D::Error> {
        T::read(deserializer).map(Member)
    }
}

struct One<T>(PhantomData<T>);

impl<T: FromText> Visitor<'_> for One<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        T::from_text(text).map_err(E::custom)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
        T::from_float(number).ok_or_else(|| E::invalid_type(Unexpected::Float(number), &self))
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }
}

struct Many<T> {
    allows_one: bool,
    member: PhantomData<T>,
}

impl<'de, T: FromText> Visitor<'de> for Many<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.allows_one {
            write!(f, "{}, or a list of them", T::EXPECTED)
        } else {
            write!(f, "a list in [brackets], each member {}", T::EXPECTED)
        }
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
        if !self.allows_one {
            return Err(E::invalid_type(Unexpected::Str(text), &self));
        }
        T::from_text(text).map(|one| vec![one]).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut members: A) -> Result<Vec<T>, A::Error> {
        std::iter::from_fn(|| members.next_element().transpose()).map(|member| member.map(|Member(m)| m)).collect()
    }
}
