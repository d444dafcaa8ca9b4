//! A request's body, with the model that it asks for.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};

use super::body::Body;
use super::fields::Fields;
use super::offer::Served;
use super::{Catalog, Failure, Result, aside_if};

/// The model is found before the rest is read, since opening it must not hold a tokenizer's thread.
pub struct Addressed {
    pub served: Arc<Served>,
    body: Body,
}

impl Addressed {
    pub fn is_slow_to_parse(&self) -> bool {
        self.body.is_slow_to_parse()
    }

    pub fn len(&self) -> usize {
        self.body.len()
    }

    /// All but `model`.
    pub fn fields(&self) -> Result<Fields<'_>> {
        let mut fields = self.body.fields()?;
        fields.skip(&["model"]);
        Ok(fields)
    }
}

impl FromRequest<Arc<Catalog>> for Addressed {
    type Rejection = Failure;

    async fn from_request(request: Request, catalog: &Arc<Catalog>) -> Result<Self> {
        let body = Body::from_request(request, catalog).await?;
        let (name, body) = aside_if(body.is_slow_to_parse(), || {
            let name = body.fields()?.optional::<String>("model")?;
            Ok((name, body))
        })
        .await?;
        Ok(Self { served: catalog.served(catalog.requested(name.as_deref())?).await?, body })
    }
}
