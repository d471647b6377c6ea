//! What the answer to a check says about its caller. Only digests leave this file.

use http::HeaderMap;
use serde_json::Value;

use crate::base::digest::{Digest, Key};
use crate::json::{Document, elements};
use crate::patterns::template::{Source, Template, jwt_claim};

/// Members that usually name the user, and those that usually wrap them. A wrong guess only prolongs a route's test.
const USER_IDS: [&str; 7] = ["id", "sub", "user_id", "userId", "uid", "username", "email"];
const USER_WRAPPERS: [&str; 5] = ["data", "user", "me", "viewer", "currentUser"];
/// Beyond this, two numbers that are not read as integers may be read as one.
const MAX_EXACT_FLOAT: f64 = (1u64 << 53) as f64;

/// The group that `shared_by` puts a caller in. `None` unless each placeholder finds values that can be told apart.
pub fn group_of(shared_by: &[Template], answer: &Document) -> Option<Key> {
    let mut digest = Digest::default();
    for found in selections(shared_by, answer) {
        let mut values: Vec<String> = found.into_iter().map(exact_text).collect::<Option<_>>()?;
        if values.is_empty() {
            return None;
        }
        values.sort_unstable();
        values.dedup();
        digest.list(values);
    }
    Some(digest.finish())
}

/// The user behind a login, where that can be told. One user's two logins prove nothing about a group.
pub fn user_of(groupings: &[Vec<Template>], answer: &Document, request: &HeaderMap) -> Option<Key> {
    let Some(id) = user_id(answer.root()) else {
        return jwt_claim(request, "sub").map(Key::of);
    };
    // A group that is made by this id has no other user to be compared with.
    let mut grouping_values = groupings.iter().flat_map(|shared_by| selections(shared_by, answer)).flatten();
    if grouping_values.any(|value| std::ptr::eq(value, id)) {
        return None;
    }
    exact_text(id).map(Key::of)
}

/// What each placeholder finds. An array counts as its elements.
fn selections<'a>(shared_by: &'a [Template], answer: &'a Document) -> impl Iterator<Item = Vec<&'a Value>> {
    shared_by.iter().flat_map(Template::sources).map(move |source| match source {
        Source::Auth(path) => path.select(answer).into_iter().flat_map(elements).collect(),
        _ => Vec::new(),
    })
}

/// The value as JSON, so that `1` is not `"1"`.
fn exact_text(value: &Value) -> Option<String> {
    let is_exact = match value {
        // Whatever was not valid Unicode has become the replacement character.
        Value::String(text) => !text.is_empty() && !text.contains(char::REPLACEMENT_CHARACTER),
        Value::Number(number) => !number.is_f64() || number.as_f64().is_some_and(|it| it.abs() < MAX_EXACT_FLOAT),
        Value::Bool(_) => true,
        Value::Null | Value::Array(_) | Value::Object(_) => false,
    };
    is_exact.then(|| value.to_string())
}

fn user_id(object: &Value) -> Option<&Value> {
    let own = USER_IDS.iter().find_map(|name| object.get(name));
    own.or_else(|| USER_WRAPPERS.iter().find_map(|name| user_id(object.get(name)?)))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{headers, seeded};

    fn templates(texts: &[&str]) -> Vec<Template> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    fn group(shared_by: &[&str], answer: &str) -> Option<Key> {
        group_of(&templates(shared_by), &Document::parse(answer.as_bytes()).unwrap())
    }

    #[test]
    fn values_are_exact() {
        let roles = [r#""admin""#, r#""Admin""#, r#""admin ""#, "1", r#""1""#, r#""01""#, "true", r#""true""#, "false"];
        let groups: BTreeSet<Key> = roles.iter().map(|role| group(&["{auth:$}"], role).unwrap()).collect();
        assert_eq!(groups.len(), roles.len());
    }

    #[test]
    fn what_cannot_be_told_apart_is_no_value() {
        for role in ["null", r#""""#, "[]", r#"["a",null]"#, "{}", r#"[["a"]]"#, r#""\ud800""#, "18446744073709551617"]
        {
            assert_eq!(group(&["{auth:$.role}"], &format!(r#"{{"role":{role}}}"#)), None, "{role}");
        }
        assert_eq!(group(&["{auth:$.role}", "{auth:$.org}"], r#"{"role":"a"}"#), None);
    }

    #[test]
    fn a_user_is_known_across_logins() {
        let user = |shared_by, answer: Value, request: &[(&str, &str)]| {
            user_of(&[templates(&[shared_by])], &answer.into(), &headers(request))
        };
        let by_role = |answer| user("{auth:$..role}", answer, &[]);
        let ann = by_role(json!({"id": 1, "role": "a"}));
        assert!(ann.is_some());
        assert_eq!(by_role(json!({"data": {"me": {"id": 1, "role": "a"}}, "now": 5})), ann);
        assert_ne!(by_role(json!({"id": 2, "role": "a"})), ann);
        assert_eq!(by_role(json!({"org": {"id": 1}, "role": "a"})), None);
        assert_eq!(user("{auth:$.id}", json!({"id": 1}), &[]), None);
        let token = [("authorization", "Bearer e30.eyJzdWIiOiJhbm4ifQ.sig")];
        assert_eq!(user("{auth:$.role}", json!({"role": "a"}), &token), Some(Key::of("ann")));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn callers_share_a_group_only_if_each_set_of_values_is_equal(
            callers in prop::collection::vec(prop::array::uniform2(prop::collection::vec("[aA,]{1,2}", 1..3)), 40)
        ) {
            let (mut sets_of_group, mut group_of_sets) = (std::collections::HashMap::new(), std::collections::HashMap::new());
            for values in callers {
                let group = group(&["{auth:$[0]}{auth:$[1]}"], &json!(values).to_string()).unwrap();
                let sets = values.map(BTreeSet::from_iter);
                prop_assert_eq!(&*sets_of_group.entry(group).or_insert(sets.clone()), &sets);
                prop_assert_eq!(*group_of_sets.entry(sets).or_insert(group), group);
            }
        }
    }
}
