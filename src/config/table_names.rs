//! Tables and columns as a config names them. Names match in any case, and without a schema they match in every schema.

use std::fmt;
use std::str::FromStr;

/// `shops`, `public.shops` or `shop_*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TablePattern {
    schema: Option<String>,
    name: String,
}

/// `shops.id` or `public.shops.id`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ColumnName {
    pub table: TablePattern,
    pub column: String,
}

/// An item of `ignore`. `a.b` may be a table in a schema or a column of a table, so it stands for both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ignored {
    pub table: Option<TablePattern>,
    pub column: Option<ColumnName>,
    text: String,
}

impl TablePattern {
    pub fn matches(&self, schema: &str, name: &str) -> bool {
        self.schema.as_ref().is_none_or(|own| matches(own, schema)) && matches(&self.name, name)
    }

    pub fn is_wildcard(&self) -> bool {
        self.name.ends_with('*')
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl ColumnName {
    pub fn matches(&self, schema: &str, table: &str, column: &str) -> bool {
        self.table.matches(schema, table) && matches(&self.column, column)
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    match pattern.strip_suffix('*') {
        Some(prefix) => name.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix)),
        None => pattern.eq_ignore_ascii_case(name),
    }
}

/// Splits at dots, and drops the quotes that SQL would need.
fn parts(text: &str) -> Option<Vec<String>> {
    let part = |part: &str| {
        let unquoted = part.trim().trim_matches(['"', '`']);
        let is_quoted = unquoted.len() < part.trim().len();
        let is_foreign = |c: char| "*{}=,<>!()".contains(c) || (c.is_whitespace() && !is_quoted);
        let is_name = !unquoted.is_empty() && !unquoted.strip_suffix('*').unwrap_or(unquoted).contains(is_foreign);
        is_name.then(|| unquoted.to_owned())
    };
    text.split('.').map(part).collect()
}

impl FromStr for TablePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<TablePattern, String> {
        match parts(text).as_deref() {
            Some([name]) => Ok(TablePattern { schema: None, name: name.clone() }),
            Some([schema, name]) => Ok(TablePattern { schema: Some(schema.clone()), name: name.clone() }),
            _ => Err(format!("`{text}` is not a table's name; write one like `shops`, `public.shops` or `shop_*`")),
        }
    }
}

impl FromStr for ColumnName {
    type Err = String;

    fn from_str(text: &str) -> Result<ColumnName, String> {
        let read = || {
            let (table, column) = text.rsplit_once('.')?;
            Some(ColumnName { table: table.parse().ok()?, column: parts(column)?.pop()? })
        };
        read().ok_or_else(|| format!("`{}` is not a column's name; write one like `shops.id`", text.trim()))
    }
}

impl FromStr for Ignored {
    type Err = String;

    fn from_str(text: &str) -> Result<Ignored, String> {
        match (text.parse().ok(), text.parse().ok()) {
            (None, None) => Err(format!("`{text}` is no table or column; write `sessions` or `users.last_login`")),
            (table, column) => Ok(Ignored { table, column, text: text.to_owned() }),
        }
    }
}

impl fmt::Display for TablePattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.schema {
            Some(schema) => write!(f, "{schema}.{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

impl fmt::Display for ColumnName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.table, self.column)
    }
}

impl fmt::Display for Ignored {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_have_a_schema_quotes_and_a_star() {
        let matches = |pattern: &str| pattern.parse::<TablePattern>().unwrap().matches("app", "Shop_items");
        assert_eq!(["shop_items", "app.shop_*", "\"app\".\"Shop_items\"", "app.*"].map(matches), [true; 4]);
        assert_eq!(["shop", "public.shop_items", "items*"].map(matches), [false; 3]);
    }

    #[test]
    fn a_mistake_is_refused_on_its_line_with_its_fix() {
        let database = "[database]\nurl = 'postgres://a@db/app'\n";
        let route = "[[route]]\npath = '/a/{id}'\nshared = true\n";
        let cases = [
            ("[database]\nurl = 'sqlite:app.db'".to_owned(), "only PostgreSQL, MySQL and MariaDB"),
            (format!("{database}ignore = ['a, b']"), "`users.last_login`"),
            (format!("{route}depends_on = ['shops']"), "add a [database] table"),
            (format!("{route}gate.source = 'table:shops.id'"), "add a [database] table"),
            (format!("{database}{route}gate.source = 'table:shops'"), "like `shops.id`"),
            (format!("{database}{route}depends_on = ['shops.id = {{slug}}']"), "the path has no `{slug}`"),
            (format!("{database}{route}narrow = [{{ only = [], depends_on = ['a'] }}]"), "give the route a depends_on"),
        ];
        for (text, fix) in cases {
            let message =
                crate::config::parse(&format!("upstream.url = 'http://app'\n{text}")).unwrap_err().to_string();
            let place = format!("configuration:{}: ", text.lines().count() + 1);
            assert!(message.starts_with(&place) && message.contains(fix), "{message}");
        }
    }
}
