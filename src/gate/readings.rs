//! Upstreams differ in how they split a path, so one path can name a row in several ways.

use crate::patterns::fold::{fold_path, splits_one_way, without_extension};

/// The ids in a request under one way of splitting its path. There are several if a parameter or header is repeated. An
/// empty list means that there are too many to read.
pub type Reading = Vec<String>;

/// The segments of a path: as sent, without `;parameters`, and decoded with dot segments resolved; then each of
/// those without its extension.
pub fn splits(path: &str) -> Vec<Vec<String>> {
    let sent = || path.split('/').filter(|segment| !segment.is_empty());
    let mut splits = vec![sent().map(str::to_owned).collect()];
    if !splits_one_way(path) || path.contains("()") {
        splits.push(sent().filter_map(|segment| segment.split(';').next()).map(str::to_owned).collect());
        splits.push(fold_path(path));
        splits.dedup();
        let stems: Vec<_> = splits.iter().filter_map(|split| without_extension(split)).collect();
        splits.extend(stems);
    }
    splits
}
