//! The values of a field's arguments, for `{arg:id}`.

use apollo_parser::cst::{self, CstNode as _};

use super::envelope::Members;
use crate::json::scalar_text;

/// A longer variable is not worth reading for its ids.
const MAX_VARIABLE_LENGTH: usize = 4 << 10;

/// A value as the document writes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Null,
    Scalar(String),
    Variable(String),
    List(Vec<Value>),
    Object(Vec<(String, Value)>),
}

/// The variables of one request, and the defaults that its operation gives them.
pub struct Variables<'a> {
    pub given: Members<'a>,
    pub defaults: &'a Value,
}

impl Value {
    /// A field's arguments, as an object.
    pub fn of_arguments(arguments: Option<cst::Arguments>) -> Option<Value> {
        let arguments = arguments.iter().flat_map(cst::Arguments::arguments);
        Value::object(arguments.map(|argument| (argument.name(), argument.value())))
    }

    /// The defaults of an operation's variables, as an object.
    pub fn of_defaults(definitions: Option<cst::VariableDefinitions>) -> Option<Value> {
        let definitions = definitions.iter().flat_map(cst::VariableDefinitions::variable_definitions);
        Value::object(definitions.filter_map(|each| Some((each.variable()?.name(), each.default_value()?.value()))))
    }

    /// `None` if a name or a value is missing, which the parser does not count as an error.
    fn object(members: impl Iterator<Item = (Option<cst::Name>, Option<cst::Value>)>) -> Option<Value> {
        let members = members.map(|(name, value)| Some((name?.text().to_string(), Value::of(value?)?)));
        members.collect::<Option<_>>().map(Value::Object)
    }

    fn of(value: cst::Value) -> Option<Value> {
        Some(match value {
            cst::Value::NullValue(_) => Value::Null,
            cst::Value::Variable(variable) => Value::Variable(variable.name()?.text().to_string()),
            cst::Value::StringValue(text) => Value::Scalar(text.into()),
            cst::Value::ListValue(list) => Value::List(list.values().map(Value::of).collect::<Option<_>>()?),
            cst::Value::ObjectValue(object) => {
                Value::object(object.object_fields().map(|field| (field.name(), field.value())))?
            }
            number_or_word => Value::Scalar(number_or_word.syntax().first_token()?.text().to_owned()),
        })
    }

    /// The scalars at a path of names, where a list counts as its elements. `None` if any of them is missing or null.
    pub fn scalars(&self, path: &[&str], variables: &Variables) -> Option<Vec<String>> {
        match (self, path) {
            (Value::Scalar(text), []) => Some(vec![text.clone()]),
            (Value::List(elements), _) => all_of(elements.iter().map(|element| element.scalars(path, variables))),
            (Value::Object(_), [name, rest @ ..]) => self.member(name)?.scalars(rest, variables),
            (Value::Variable(name), _) => match variables.given.get(name) {
                Some(json) if json.len() > MAX_VARIABLE_LENGTH => None,
                Some(json) => json_scalars(&serde_json::from_str(json).ok()?, path),
                // The parser allows no variable in a default, so this ends.
                None => variables.defaults.member(name)?.scalars(path, variables),
            },
            _ => None,
        }
    }

    pub fn members(&self) -> &[(String, Value)] {
        if let Value::Object(members) = self { members } else { &[] }
    }

    fn member(&self, wanted: &str) -> Option<&Value> {
        self.members().iter().find(|(name, _)| name == wanted).map(|(_, value)| value)
    }

    /// About how many bytes it holds.
    pub fn weight(&self) -> usize {
        let held = match self {
            Value::Null => 0,
            Value::Scalar(text) | Value::Variable(text) => text.len(),
            Value::List(elements) => elements.iter().map(Value::weight).sum(),
            Value::Object(members) => members.iter().map(|(name, value)| name.len() + value.weight()).sum(),
        };
        held + 4 * size_of::<Value>()
    }
}

fn json_scalars(value: &serde_json::Value, path: &[&str]) -> Option<Vec<String>> {
    match (value, path) {
        (serde_json::Value::Array(elements), _) => all_of(elements.iter().map(|element| json_scalars(element, path))),
        (_, [name, rest @ ..]) => json_scalars(value.get(name)?, rest),
        (_, []) => Some(vec![scalar_text(value)?]),
    }
}

/// An empty list names no row, and many resolvers then return them all. So it counts as missing too.
fn all_of(lists: impl Iterator<Item = Option<Vec<String>>>) -> Option<Vec<String>> {
    const MAX_VALUES: usize = 1000;
    let mut all = Vec::new();
    for list in lists {
        all.extend(list?);
        if all.len() > MAX_VALUES {
            return None;
        }
    }
    (!all.is_empty()).then_some(all)
}
