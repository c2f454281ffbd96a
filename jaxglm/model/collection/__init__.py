"""Collections of models with the same terms, fitted in one batch."""
