//! Request targets: resolving a reference to one, and showing one.

use percent_encoding::{AsciiSet, CONTROLS};

/// What a browser percent-encodes before it sends an address.
pub const UNSENDABLE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// The authority that a link or a `Location` names, if any, and the target that it leads to from `base` (RFC 3986 5.2).
pub fn resolve<'a>(base: &str, reference: &'a str) -> (Option<&'a str>, String) {
    let mut reference = reference.trim().split('#').next().unwrap_or_default();
    let is_scheme = |text: &str| text.is_empty() || text.ends_with(':') && !text.contains(['/', '?']);
    if let Some((_, rest)) = reference.split_once("//").filter(|(scheme, _)| is_scheme(scheme)) {
        let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        return (Some(authority), format!("/{}", target.strip_prefix('/').unwrap_or(target)));
    }
    let path = base.split('?').next().unwrap_or_default();
    let target = match reference.chars().next() {
        Some('/') => reference.to_owned(),
        Some('?') => format!("{path}{reference}"),
        _ => {
            let mut directory = parent(path);
            while let Some((dots @ ("." | ".."), rest)) = reference.split_once('/') {
                (directory, reference) = (if dots == ".." { parent(directory) } else { directory }, rest);
            }
            format!("{directory}/{reference}")
        }
    };
    (None, target)
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').unwrap_or_default().0
}

/// A path as a report may show it: Java puts a session id after a `;`.
pub fn without_session(path: &str) -> &str {
    path.split(';').next().unwrap_or_default()
}

/// In a path or a query, these would end a value or stand for something else.
pub const DELIMITERS: [char; 4] = ['?', '#', '&', '+'];

/// A value as a client spells it in a target.
pub fn escaped(value: String) -> String {
    DELIMITERS.into_iter().fold(value, |value, special| match value.contains(special) {
        true => value.replace(special, &format!("%{:X}", special as u8)),
        false => value,
    })
}
