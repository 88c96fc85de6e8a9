"""Operations on whole arrays, for models that keep no state between passes, such as pictures."""
