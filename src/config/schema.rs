//! The file's JSON Schema, for editors. The doc comments of the settings become its descriptions.

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;

use super::settings::Config;

/// Uses draft 7, which every editor's TOML plugin reads.
pub fn schema() -> serde_json::Value {
    // Some defaults depend on the machine, so the descriptions state them instead.
    let without_defaults = RecursiveTransform(|schema: &mut Schema| drop(schema.remove("default")));
    let mut settings = SchemaSettings::draft07().with_transform(without_defaults);
    settings.inline_subschemas = true;
    settings.into_generator().into_root_schema_for::<Config>().into()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;

    fn tables_in(schema: &Value, tables: &mut BTreeSet<BTreeSet<String>>) {
        let each = schema.get("items").or(schema.get("additionalProperties")).filter(|each| each.is_object());
        let Some(keys) = each.unwrap_or(schema)["properties"].as_object() else { return };
        tables.insert(keys.keys().cloned().collect());
        for (key, value) in keys {
            assert!(value["description"].is_string(), "`{key}` has no description");
            tables_in(value, tables);
        }
    }

    #[test]
    fn it_has_exactly_the_keys_that_are_read() {
        let mut described = BTreeSet::new();
        tables_in(&super::schema(), &mut described);
        let read =
            crate::config::error_help::tables().into_iter().map(|(_, keys)| keys.into_iter().collect()).collect();
        let differing: Vec<_> = described.symmetric_difference(&read).collect();
        assert!(differing.is_empty(), "the schema and the hints differ in these tables: {differing:?}");
    }
}
