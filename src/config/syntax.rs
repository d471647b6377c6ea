//! How a key's value is written in the file. `#[serde(with = "Flag")]` reads the key and gives it its JSON Schema.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserializer, Serializer};

use super::text::KeyValue;

macro_rules! syntaxes {
    ($($name:ident: $schema:tt)*) => {$(
        pub struct $name;

        #[allow(dead_code, reason = "a key with its own `deserialize_with` takes only the schema")]
        impl $name {
            pub fn deserialize<'de, D: Deserializer<'de>, T: KeyValue>(deserializer: D) -> Result<T, D::Error> {
                T::read(deserializer)
            }

            /// schemars calls this for a key's default, which `schema` then removes.
            pub fn serialize<T, S: Serializer>(_: &T, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_none()
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

// Any value may be a string that holds a `${VARIABLE}`.
syntaxes! {
    Text: { "type": "string" }
    List: { "type": "array", "items": { "type": "string" } }
    HeaderTable: { "type": "object", "additionalProperties": { "type": ["string", "integer"] } }
    Flag: { "type": ["boolean", "string"], "pattern": r"^\s*(true|false)\s*$|\$\{" }
    Count: { "type": ["integer", "string"], "minimum": 0, "pattern": r"^\s*[0-9]+\s*$|\$\{" }
    Share: { "type": ["number", "string"], "minimum": 0, "maximum": 1, "pattern": r"[0-9]|\$\{" }
    Size: { "type": ["string", "integer"], "pattern": r"^[0-9]|\$\{", "examples": ["128MiB"] }
    Period: { "type": "string", "pattern": r"[0-9].*[a-zA-Z]\s*$|\$\{", "examples": ["30s", "5m"] }
    Window: { "type": "string", "pattern": r"[a-zA-Z]\s*$|\$\{", "examples": ["1m", "forever"] }
    Frequency: { "type": "string", "pattern": r"[0-9]\s*/|\$\{", "examples": ["10/s", "600/m"] }
    Methods: { "type": "array", "items": { "type": "string", "examples": ["GET", "QUERY", "POST", "PUT", "PATCH", "DELETE"] } }
    Word: { "type": ["string", "integer"] }
    TextOrList: { "type": ["string", "array"], "items": { "type": "string" } }
}
