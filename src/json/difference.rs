//! Where two JSON values first differ. The answer is safe to show: it holds no value, and no key that may be data.

use serde_json::Value;

const MAX_NAME: usize = 40;

/// A JSONPath such as `$.data[*].price`. `None` if the values are equal.
pub fn first_difference(old: &Value, new: &Value) -> Option<String> {
    (old != new).then(|| format!("${}", path_beneath(old, new)))
}

fn path_beneath(old: &Value, new: &Value) -> String {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let Some(name) = old.keys().chain(new.keys()).find(|name| old.get(*name) != new.get(*name)) else {
                return String::new();
            };
            match (old.get(name), new.get(name)) {
                (Some(old), Some(new)) if is_field_name(name) => format!(".{name}{}", path_beneath(old, new)),
                (Some(old), Some(new)) => format!(".*{}", path_beneath(old, new)),
                // A key that comes and goes may be a row's name.
                _ => String::new(),
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            let differing = old.iter().zip(new).find(|(old, new)| old != new);
            differing.map(|(old, new)| format!("[*]{}", path_beneath(old, new))).unwrap_or_default()
        }
        _ => String::new(),
    }
}

fn is_field_name(name: &str) -> bool {
    let digits = name.bytes().filter(u8::is_ascii_digit).count();
    name.len() <= MAX_NAME
        && digits <= 2
        && name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_names_fields_and_never_data() {
        let cases = [
            (json!({"a": 1, "b": [1]}), json!({"b": [1], "a": 1}), None),
            (
                json!({"data": [{"price": 1}, {"price": 2}]}),
                json!({"data": [{"price": 1}, {"price": 3}]}),
                Some("$.data[*].price"),
            ),
            (json!({"data": [1]}), json!({"data": [1, 2]}), Some("$.data")),
            (json!({"ann@shop.test": {"seen": 1}}), json!({"ann@shop.test": {"seen": 2}}), Some("$.*.seen")),
            (json!({"users": {"ann": 1}}), json!({"users": {"bob": 1}}), Some("$.users")),
            (json!(1), json!("secret"), Some("$")),
        ];
        for (old, new, path) in cases {
            assert_eq!(first_difference(&old, &new).as_deref(), path, "{old} {new}");
        }
    }
}
