//! Why a GraphQL request is a write.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteCause {
    Mutation,
    /// A form, an upload, a compressed body, a GET with a body, or a method other than GET and POST.
    NotJson,
    /// The JSON or the URL is malformed, or servers could read it in more than one way.
    Ambiguous,
    /// The document has an error, or does not say which operation to run.
    Unparsable,
    TooLarge,
    UnknownHash,
    WrongHash,
}

impl WriteCause {
    pub fn explanation(self) -> &'static str {
        match self {
            WriteCause::Mutation => "it has a mutation",
            WriteCause::NotJson => "it is neither a plain GET nor a POST of uncompressed JSON",
            WriteCause::Ambiguous => {
                "it is malformed, gives a parameter twice, or has one beyond query, operationName, variables and extensions"
            }
            WriteCause::Unparsable => "its document has an error, or does not say which operation to run",
            WriteCause::TooLarge => "it is too large to read",
            WriteCause::UnknownHash => "it names a persisted query that seawall has not seen",
            WriteCause::WrongHash => "its hash is not the SHA-256 of its document",
        }
    }
}
