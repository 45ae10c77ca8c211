pub use kantele_gusli as gusli;
