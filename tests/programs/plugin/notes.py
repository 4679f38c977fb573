def note(text):
    with open("notes", "a") as file:
        file.write(f"{text}\n")
