//! The reader against serde_json, and queries of a pruned body against those of the whole.

use std::io::BufReader;

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use super::*;
use crate::seeded;

fn read(text: &[u8], wanted: &Wanted) -> Result<Document, Unreadable> {
    Document::read(&HeaderMap::new(), text, wanted, BUDGET.empty())
}

fn bodies() -> impl Strategy<Value = Value> {
    let scalars = vec![json!(null), json!(true), json!(0), json!(1), json!(1.5), json!("a"), json!("é\n\"")];
    select(scalars).prop_recursive(4, 40, 4, |inner| {
        let names = select(vec!["a", "b", "é", "a'b", "0"]).prop_map(str::to_owned);
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((names, inner), 0..5).prop_map(Value::from_iter),
        ]
    })
}

fn filters(segments: impl Strategy<Value = String> + Clone) -> impl Strategy<Value = String> {
    let singular = || r#"(\.a|\.b|\.é|\[0\]|\[-1\]| \['a'\]){0,2}"#;
    let forms = select(vec![
        "@MANY",
        "!@MANY",
        "count(@MANY) > 1",
        "value(@MANY) == @ONE",
        "@ONE == null",
        "1 != @ONE",
        "@ONE == ']@.b'",
        "@ONE == @TWO",
        "@ONE <= @TWO",
        "@ONE < @TWO",
        "length(@ONE) == 2",
        "search(@ONE, @TWO)",
    ]);
    let test = (forms, segments, singular(), singular())
        .prop_map(|(form, many, one, two)| form.replace("MANY", &many).replace("ONE", &one).replace("TWO", &two));
    (prop::collection::vec(test, 1..3), select(vec![" && ", "||"])).prop_map(|(tests, joint)| tests.join(joint))
}

fn segments() -> BoxedStrategy<String> {
    let plain = r#"(\.a|\.b|\.é|\.\*|\[\*\]|\[[01]\]|\[-1\]|\[1:\]|\[ "a" \]|\['a','b'\]|\['a\\'b'\]|\['0'\]|\.\.a|\.\.\[0\]){0,2}"#;
    let filtered = |inner: BoxedStrategy<String>| {
        (inner.clone(), filters(inner.clone()), inner).prop_map(|(head, test, tail)| format!("{head}[?{test}]{tail}"))
    };
    plain.prop_recursive(2, 4, 2, filtered).boxed()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_path_finds_the_same_in_a_pruned_body(
        way in segments(),
        last in select(vec!["", "", "", "[?@ == $.a]"]),
        bodies in prop::collection::vec(bodies(), 20),
    ) {
        let path: JsonPath = format!("${way}{last}").parse().unwrap();
        for body in bodies {
            let pruned = read(body.to_string().as_bytes(), path.wanted()).unwrap();
            prop_assert_eq!(path.texts(&pruned), path.texts(&body.into()));
        }
    }

    #[test]
    fn a_rule_says_the_same_of_a_pruned_body(test in filters(segments()), bodies in prop::collection::vec(bodies(), 20)) {
        let rule: JsonRule = test.parse().unwrap();
        for body in bodies {
            let pruned = read(body.to_string().as_bytes(), rule.wanted()).unwrap();
            prop_assert_eq!(rule.matches(&pruned), rule.matches(&body.into()));
        }
    }

    #[test]
    fn it_takes_the_texts_that_serde_json_takes(
        body in bodies(),
        edits in prop::collection::vec((any::<prop::sample::Index>(), r#"[-+.e01 ,:"\\\[\]{}\n]?"#), 20),
    ) {
        let whole = format!(r#"[{body:#}, -0.5e+1, "\ud83d\ude00\u00e9\/"]"#);
        for (place, edit) in edits {
            let mut chars: Vec<String> = whole.chars().map(String::from).collect();
            *place.get_mut(&mut chars) = edit;
            let text = chars.concat();
            let is_json = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
            prop_assert_eq!(read(text.as_bytes(), &Wanted::default()).is_ok(), is_json);
            let in_pieces = BufReader::with_capacity(3, text.as_bytes());
            let ours = reader::read(in_pieces, &Wanted::everything(), &mut Allowance::new(BUDGET.empty(), 0));
            prop_assert_eq!(ours.is_ok(), is_json);
            if let Ok(theirs) = serde_json::from_str::<Value>(&text) {
                prop_assert_eq!(ours, Ok(theirs));
            }
        }
    }
}

#[test]
fn the_usual_rules_keep_nothing_of_the_rows() {
    let rule: JsonRule = "@.code != 200 || @.data == null || @.errors[1].code".parse().unwrap();
    let body = json!({"code": 200, "data": [{"id": 1}], "errors": [1, {"code": 2, "at": 3}, 4], "more": "x"});
    let pruned = read(body.to_string().as_bytes(), rule.wanted()).unwrap();
    assert_eq!(*pruned.root(), json!({"code": 200, "data": [], "errors": [null, {"code": 2}]}));
}

#[test]
fn a_lone_surrogate_is_json() {
    let text = br#"{"\udc00": "\ud83d", "b": "\ud83d\ud83d\ude00\ude00", "c": "\ud83dx\ude00"}"#;
    let expected = json!({"\u{fffd}": "\u{fffd}", "b": "\u{fffd}\u{1f600}\u{fffd}", "c": "\u{fffd}x\u{fffd}"});
    assert_eq!(*Document::parse(text).unwrap().root(), expected);
}

#[test]
fn depth_counts_only_where_it_is_kept() {
    let deep = "[".repeat(5000) + &"]".repeat(5000);
    assert!(read(deep.as_bytes(), &Wanted::default()).is_ok());
    assert_eq!(read(deep.as_bytes(), &Wanted::everything()).err(), Some(Unreadable::TooLarge));
    assert_eq!(read(&deep.as_bytes()[1..], &Wanted::default()).err(), Some(Unreadable::NotJson));
}
