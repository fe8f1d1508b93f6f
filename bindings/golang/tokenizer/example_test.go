package tokenizer_test

import (
	"fmt"
	"log"

	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

func Example() {
	// Give it a model's folder. This one has a vocabulary of nine tokens.
	bert, err := tokenizer.Load("testdata/bert")
	if err != nil {
		log.Fatal(err)
	}
	ids, err := bert.Encode("Cafés open?", true)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(ids)
	fmt.Println(bert.Decode(ids, true))
	fmt.Printf("%q %q\n", bert.TokenBytes(ids[1]), bert.TokenBytes(ids[2]))
	// Output:
	// [1 3 4 5 8 2]
	// cafes open?
	// " cafe" "s"
}

func ExampleTokenizer_EncodePair() {
	bert, err := tokenizer.Load("testdata/bert")
	if err != nil {
		log.Fatal(err)
	}
	ids, segmentIDs, err := bert.EncodePair("Open?", "Cafés open at nine", 8)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(bert.Decode(ids, false))
	fmt.Println(segmentIDs)
	// Output:
	// [CLS] open? [SEP] cafes open [SEP]
	// [0 0 0 0 1 1 1 1]
}
