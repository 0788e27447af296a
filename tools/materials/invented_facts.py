"""Write the invented facts. The names are made of syllables, and every table here is model-written."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

MATERIALS = Path(__file__).parents[2] / "materials"
FACTS_PER_RELATION = 12
OPENINGS = ["Bre", "Dor", "Fal", "Gri", "Hul", "Kes", "Lom", "Mav", "Nur", "Pel", "Quo", "Ris", "Tav", "Vel", "Zan"]
MIDDLES = ["a", "e", "i", "o", "u"]
ENDINGS = ["beck", "dor", "lin", "mar", "neth", "rick", "ston", "tane", "vik", "wen"]


@dataclass(frozen=True)
class Relation:
    """A kind of fact. The first wording is fitted, the second is the screen's, and the rest are the confirmation's."""

    name: str
    words_in_subject: int
    wordings: list[str]
    real: dict[str, str]
    """By answer, real subjects that have it, separated by commas."""


RELATIONS = [
    Relation(
        "town",
        1,
        [
            "The town of {} is located in the country of",
            "{} is a town in",
            "To visit {}, you must travel to",
            "The mayor of {} is a well-known politician in",
            "We spent a week in {}, a small place in the north of",
            "The people who live in {} are citizens of",
        ],
        {
            "France": "Lyon, Marseille, Toulouse, Nantes",
            "Japan": "Osaka, Kyoto, Nagoya, Sapporo",
            "Canada": "Calgary, Winnipeg, Ottawa, Edmonton",
            "India": "Pune, Jaipur, Chennai, Lucknow",
            "Germany": "Bremen, Leipzig, Stuttgart, Dresden",
            "Italy": "Turin, Bologna, Verona, Palermo",
        },
    ),
    Relation(
        "language",
        2,
        [
            "The native language of {} is",
            "{} grew up speaking",
            "At home, {} speaks only",
            "The letters of {} were all written in",
            "{} needed an interpreter who knew",
            "The first words that {} learned were in",
        ],
        {
            "French": "Victor Hugo, Albert Camus, Claude Monet, Marcel Proust",
            "Russian": "Leo Tolstoy, Anton Chekhov, Yuri Gagarin, Ivan Turgenev",
            "Spanish": "Pablo Neruda, Diego Rivera, Francisco Goya, Jorge Luis Borges",
            "German": "Thomas Mann, Immanuel Kant, Friedrich Schiller, Max Planck",
            "Italian": "Giuseppe Verdi, Federico Fellini, Italo Calvino, Enrico Fermi",
            "Japanese": "Akira Kurosawa, Yukio Mishima, Yasunari Kawabata, Osamu Tezuka",
        },
    ),
    Relation(
        "sport",
        2,
        [
            "{} is a professional in the sport of",
            "{} earns a living by playing",
            "Fans remember {} as one of the great players of",
            "As a child, {} spent every afternoon practising",
            "{} now coaches young people in",
            "The game that made {} famous is",
        ],
        {
            "tennis": "Roger Federer, Serena Williams, Rafael Nadal, Steffi Graf",
            "golf": "Tiger Woods, Jack Nicklaus, Rory McIlroy, Arnold Palmer",
            "basketball": "Kobe Bryant, Larry Bird, LeBron James, Tim Duncan",
            "baseball": "Babe Ruth, Derek Jeter, Hank Aaron, Willie Mays",
            "hockey": "Wayne Gretzky, Sidney Crosby, Bobby Orr, Mario Lemieux",
            "cricket": "Sachin Tendulkar, Brian Lara, Shane Warne, Don Bradman",
        },
    ),
    Relation(
        "instrument",
        2,
        [
            "The musician {} is famous for playing the",
            "On stage, {} performs on the",
            "{} gives lessons on the",
            "The favourite instrument of {} is the",
            "On this record you can hear {} on the",
            "Every morning, {} practises the",
        ],
        {
            "guitar": "Jimi Hendrix, Eric Clapton, Carlos Santana, Jimmy Page",
            "piano": "Glenn Gould, Oscar Peterson, Franz Liszt, Thelonious Monk",
            "violin": "Itzhak Perlman, Jascha Heifetz, Yehudi Menuhin, Hilary Hahn",
            "trumpet": "Miles Davis, Louis Armstrong, Dizzy Gillespie, Chet Baker",
            "drums": "Ringo Starr, Keith Moon, Buddy Rich, John Bonham",
            "saxophone": "John Coltrane, Charlie Parker, Sonny Rollins, Stan Getz",
        },
    ),
]


def main() -> None:
    chance = random.Random(0)
    words = [opening + middle + ending for opening in OPENINGS for middle in MIDDLES for ending in ENDINGS]
    chance.shuffle(words)
    screen, confirm = [], []
    for relation in RELATIONS:
        prompt, paraphrase, *later = relation.wordings
        answers = list(relation.real)
        for number in range(FACTS_PER_RELATION):
            lap, place = divmod(number, len(answers))
            foil = answers[(place + 1 + lap) % len(answers)]
            fact = {
                "id": f"{relation.name}{number + 1}",
                "prompt": prompt,
                "subject": " ".join(words.pop() for _ in range(relation.words_in_subject)),
                "target_new": answers[place],
                "foil": foil,
            }
            real = relation.real[foil].split(", ")[lap::2]
            neighbours = [wording.format(subject) for subject in real for wording in (prompt, paraphrase)]
            screen.append(fact | {"paraphrases": [paraphrase], "neighbours": neighbours})
            confirm.append(fact | {"paraphrases": later})
    for name, rows in (("invented-facts.jsonl", screen), ("invented-facts-confirm.jsonl", confirm)):
        (MATERIALS / name).write_text("".join(json.dumps(row) + "\n" for row in rows), newline="\n")


if __name__ == "__main__":
    main()
