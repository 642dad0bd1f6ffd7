"""What is stored: the models that users gave, with their versions."""
