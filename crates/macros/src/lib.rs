//! The derives of ferrybus. Use them through the `ferrybus` crate.

use proc_macro::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{DeriveInput, Expr, LitInt, LitStr, Member, Type, parse_macro_input};

/// Implements `IntegrationEvent`, from an `#[event(...)]` attribute.
///
/// | Setting | Meaning |
/// |---|---|
/// | `name = "order.placed"` | The event's type on the wire. Required. |
/// | `topic = ORDERS` | A constant `Topic`. Required. |
/// | `key = order_id` | A field that implements `Display`. Required on an ordered topic. |
/// | `version = 2` | The default is 1. |
/// | `codec = RawBytes` | The default is `Json`. |
#[proc_macro_derive(IntegrationEvent, attributes(event))]
pub fn derive_integration_event(input: TokenStream) -> TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    integration_event(&input).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Implements `DomainEvent`.
#[proc_macro_derive(DomainEvent)]
pub fn derive_domain_event(input: TokenStream) -> TokenStream {
    let DeriveInput { ident, generics, .. } = parse_macro_input!(input as DeriveInput);
    let (parameters, arguments, bounds) = generics.split_for_impl();
    quote!(impl #parameters ::ferrybus::DomainEvent for #ident #arguments #bounds {}).into()
}

#[derive(Default)]
struct Settings {
    name: Option<LitStr>,
    version: Option<LitInt>,
    topic: Option<Expr>,
    key: Option<Member>,
    codec: Option<Type>,
}

fn read_settings(input: &DeriveInput) -> syn::Result<Settings> {
    let mut settings = Settings::default();
    for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("event")) {
        attribute.parse_nested_meta(|meta| {
            let setting = meta.path.get_ident().map(ToString::to_string).unwrap_or_default();
            let repeated = match setting.as_str() {
                "name" => settings.name.replace(meta.value()?.parse()?).is_some(),
                "version" => settings.version.replace(meta.value()?.parse()?).is_some(),
                "topic" => settings.topic.replace(meta.value()?.parse()?).is_some(),
                "key" => settings.key.replace(meta.value()?.parse()?).is_some(),
                "codec" => settings.codec.replace(meta.value()?.parse()?).is_some(),
                _ => {
                    return Err(meta.error("expected `name`, `version`, `topic`, `key` or `codec`"));
                }
            };
            if repeated { Err(meta.error("this setting is given twice")) } else { Ok(()) }
        })?;
    }
    Ok(settings)
}

fn integration_event(input: &DeriveInput) -> syn::Result<proc_macro2::TokenStream> {
    let Settings { name, version, topic, key, codec } = read_settings(input)?;
    let ident = &input.ident;
    let (Some(name), Some(topic)) = (name.filter(|name| !name.value().is_empty()), topic) else {
        return Err(syn::Error::new(
            ident.span(),
            r#"add `#[event(name = "thing.happened", topic = TOPIC)]`"#,
        ));
    };
    let version = version.map(|version| quote!(const VERSION: u32 = #version;));
    let codec = codec.map_or_else(|| quote!(::ferrybus::Json), |codec| quote!(#codec));
    let key_check = key.is_none().then(|| {
        quote_spanned! {topic.span()=>
            const _: () = {
                const DECLARED: &::ferrybus::Topic = &#topic;
                assert!(!DECLARED.is_ordered(), "an event on an ordered topic needs `key = FIELD`");
            };
        }
    });
    let key = key.map(|field| {
        quote! {
            fn key(&self) -> ::core::option::Option<::std::string::String> {
                ::core::option::Option::Some(::std::string::ToString::to_string(&self.#field))
            }
        }
    });
    let (parameters, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        impl #parameters ::ferrybus::IntegrationEvent for #ident #arguments #bounds {
            const NAME: &'static str = #name;
            const TOPIC: &'static ::ferrybus::Topic = &#topic;
            #version
            type Codec = #codec;
            #key
        }
        #key_check
    })
}
